// Products with a panel two vectors wide, and the tiles of flash attention. There, lanes run along
// the queries, so no reduction crosses lanes.
// Highway includes this file once for each target.

#if defined(RANKSCOPE_KERNELS_CPU_SIMD_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKSCOPE_KERNELS_CPU_SIMD_PANELS_INL_H
#undef RANKSCOPE_KERNELS_CPU_SIMD_PANELS_INL_H
#else
#define RANKSCOPE_KERNELS_CPU_SIMD_PANELS_INL_H
#endif

#include <utility>

#include "kernels/cpu/simd/routines.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankscope::kernels::cpu::HWY_NAMESPACE {

inline constexpr int64_t panel_width = 2 * lanes;

// The lanes of the vector at `column` that see key `key`.
HWY_INLINE auto sees(int64_t key, int64_t unmasked, int64_t column) {
  return hn::Gt(hn::Iota(Floats(), 0), splat(static_cast<float>(key - unmasked - column)));
}

// The parameter pack unrolls the rows, which keeps the sums in registers.
template <int... row>
HWY_INLINE void multiply_rows(const PanelProduct& product, int64_t first_row,
                              std::integer_sequence<int, row...> /*rows*/) {
  Vec left[] = {(static_cast<void>(row), zeros())...};
  Vec right[] = {(static_cast<void>(row), zeros())...};
  const int64_t a_stride = product.a_row_stride;
  const float* a = product.a + first_row * a_stride;
  const float* b = product.b;

  const int64_t unmasked = std::clamp<int64_t>(product.unmasked, 0, product.depth);
  for (int64_t p = 0; p < unmasked; ++p, a += product.a_depth_stride, b += product.b_stride) {
    const Vec b_left = load(b);
    const Vec b_right = load(b + lanes);
    ((left[row] = hn::MulAdd(splat(a[row * a_stride]), b_left, left[row]),
      right[row] = hn::MulAdd(splat(a[row * a_stride]), b_right, right[row])),
     ...);
  }
  for (int64_t p = unmasked; p < product.depth;
       ++p, a += product.a_depth_stride, b += product.b_stride) {
    const auto in_left = sees(p, product.unmasked, 0);
    const auto in_right = sees(p, product.unmasked, lanes);
    const Vec b_left = hn::IfThenElseZero(in_left, load(b));
    const Vec b_right = hn::IfThenElseZero(in_right, load(b + lanes));
    ((left[row] =
          hn::MulAdd(hn::IfThenElseZero(in_left, splat(a[row * a_stride])), b_left, left[row]),
      right[row] =
          hn::MulAdd(hn::IfThenElseZero(in_right, splat(a[row * a_stride])), b_right, right[row])),
     ...);
  }

  const int64_t c_stride = product.c_stride;
  float* c = product.c + first_row * c_stride;
  if (product.accumulate) {
    ((left[row] = hn::Add(left[row], load(c + row * c_stride)),
      right[row] = hn::Add(right[row], load(c + row * c_stride + lanes))),
     ...);
  }
  ((store(left[row], c + row * c_stride), store(right[row], c + row * c_stride + lanes)), ...);
}

// Six rows by two vectors, the two of b and one of a fill 15 of AVX2's 16 registers.
inline void multiply_panel(const PanelProduct& product) {
  int64_t row = 0;
  // Eight rows go faster as 4 + 4 than as 6 + 2.
  for (; product.rows - row >= 6 && product.rows - row != 8; row += 6) {
    multiply_rows(product, row, std::make_integer_sequence<int, 6>());
  }
  for (; product.rows - row >= 4; row += 4) {
    multiply_rows(product, row, std::make_integer_sequence<int, 4>());
  }
  for (; row < product.rows; ++row) {
    multiply_rows(product, row, std::make_integer_sequence<int, 1>());
  }
}

inline void spread(const float* row, int64_t n, float* panels, int64_t step) {
  for (; n >= panel_width; n -= panel_width, row += panel_width, panels += step) {
    store(load(row), panels);
    store(load(row + lanes), panels + lanes);
  }
  std::copy_n(row, n, panels);
}

inline void transpose(const float* x, int64_t x_stride, int64_t rows, int64_t columns, float* y,
                      int64_t y_stride) {
  int64_t whole_rows = 0;
  int64_t whole_columns = 0;
#if HWY_TARGET != HWY_SCALAR
  whole_rows = rows / 4 * 4;
  whole_columns = columns / 4 * 4;
  const hn::FixedTag<float, 4> four;
  for (int64_t i = 0; i < whole_rows; i += 4) {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      const float* from = x + i * x_stride + j;
      const auto a = hn::LoadU(four, from);
      const auto b = hn::LoadU(four, from + x_stride);
      const auto c = hn::LoadU(four, from + 2 * x_stride);
      const auto d = hn::LoadU(four, from + 3 * x_stride);
      const auto ac_low = hn::InterleaveLower(four, a, c);
      const auto bd_low = hn::InterleaveLower(four, b, d);
      const auto ac_high = hn::InterleaveUpper(four, a, c);
      const auto bd_high = hn::InterleaveUpper(four, b, d);
      float* to = y + j * y_stride + i;
      hn::StoreU(hn::InterleaveLower(four, ac_low, bd_low), four, to);
      hn::StoreU(hn::InterleaveUpper(four, ac_low, bd_low), four, to + y_stride);
      hn::StoreU(hn::InterleaveLower(four, ac_high, bd_high), four, to + 2 * y_stride);
      hn::StoreU(hn::InterleaveUpper(four, ac_high, bd_high), four, to + 3 * y_stride);
    }
  }
#endif
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      y[j * y_stride + i] = x[i * x_stride + j];
    }
  }
}

inline void softmax_step(const ScorePanel& panel, float* max, float* sum, float* out,
                         int64_t head_size) {
  const auto [scores, stride, keys, unmasked] = panel;
  for (int64_t column = 0; column < panel_width; column += lanes) {
    float* s = scores + column;
    for (int64_t key = std::clamp<int64_t>(unmasked, 0, keys); key < keys; ++key) {
      store(hn::IfThenElse(sees(key, unmasked, column), load(s + key * stride), splat(-infinity)),
            s + key * stride);
    }
    // If the maximum misses a NaN, the exponential still carries it into the sum.
    const Vec old_max = load(max + column);
    Vec new_max = old_max;
    for (int64_t key = 0; key < keys; ++key) new_max = hn::Max(load(s + key * stride), new_max);

    Vec total = zeros();
    for (int64_t key = 0; key < keys; ++key) {
      const Vec p = exp(hn::Sub(load(s + key * stride), new_max));
      store(p, s + key * stride);
      total = hn::Add(total, p);
    }
    const Vec shrink = exp(hn::Sub(old_max, new_max));
    store(new_max, max + column);
    store(hn::MulAdd(load(sum + column), shrink, total), sum + column);
    for (int64_t i = column; i < head_size * panel_width; i += panel_width) {
      store(hn::Mul(load(out + i), shrink), out + i);
    }
  }
}

inline void softmax_step_backward(const ScorePanel& panel, const float* lse, const float* mean,
                                  float* grads) {
  const auto [scores, stride, keys, unmasked] = panel;
  for (int64_t column = 0; column < panel_width; column += lanes) {
    const Vec shift = load(lse + column);
    const Vec center = load(mean + column);
    for (int64_t key = 0; key < keys; ++key) {
      const int64_t i = key * stride + column;
      const Vec p = exp(hn::Sub(load(scores + i), shift));
      store(p, scores + i);
      store(hn::Mul(p, hn::Sub(load(grads + i), center)), grads + i);
    }
    for (int64_t key = std::clamp<int64_t>(unmasked, 0, keys); key < keys; ++key) {
      const int64_t i = key * stride + column;
      const auto visible = sees(key, unmasked, column);
      store(hn::IfThenElseZero(visible, load(scores + i)), scores + i);
      store(hn::IfThenElseZero(visible, load(grads + i)), grads + i);
    }
  }
}

}  // namespace rankscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
