// The routines that work along one row.
// Highway includes this file once for each target.

#if defined(RANKSCOPE_KERNELS_CPU_SIMD_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKSCOPE_KERNELS_CPU_SIMD_ROWS_INL_H
#undef RANKSCOPE_KERNELS_CPU_SIMD_ROWS_INL_H
#else
#define RANKSCOPE_KERNELS_CPU_SIMD_ROWS_INL_H
#endif

#include <cmath>

#include "kernels/cpu/simd/routines.h"
#include "kernels/cpu/simd/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rankscope::kernels::cpu::HWY_NAMESPACE {

inline void add(const float* a, const float* b, int64_t n, float* sum) {
  for_each_vector(n, [=](auto at) HWY_ATTR { at.write(hn::Add(at.read(a), at.read(b)), sum); });
}

inline void scale(const float* x, float factor, int64_t n, float* y) {
  for_each_vector(n, [=](auto at) HWY_ATTR { at.write(hn::Mul(at.read(x), splat(factor)), y); });
}

inline void add_scaled(const float* x, float factor, int64_t n, float* y) {
  for_each_vector(
      n, [=](auto at) HWY_ATTR { at.write(hn::MulAdd(at.read(x), splat(factor), at.read(y)), y); });
}

inline float dot(const float* a, const float* b, int64_t n) {
  return sum_over(
      n, [=](auto at, Vec sum) HWY_ATTR { return hn::MulAdd(at.read(a), at.read(b), sum); });
}

inline double sum_of_squares(const float* x, int64_t n) {
  const hn::ScalableTag<double> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  constexpr int64_t width = hn::MaxLanes(decltype(doubles)());
  const auto step = [&](int64_t i, auto sum) HWY_ATTR {
    const auto value = hn::PromoteTo(doubles, hn::LoadU(floats, x + i));
    return hn::MulAdd(value, value, sum);
  };
  auto a = hn::Zero(doubles), b = a, c = a, d = a;
  int64_t i = 0;
  for (; i + 4 * width <= n; i += 4 * width) {
    a = step(i, a);
    b = step(i + width, b);
    c = step(i + 2 * width, c);
    d = step(i + 3 * width, d);
  }
  double total = hn::GetLane(hn::SumOfLanes(doubles, hn::Add(hn::Add(a, b), hn::Add(c, d))));
  for (; i < n; ++i) total += double{x[i]} * x[i];
  return total;
}

HWY_INLINE Vec sigmoid(Vec x) { return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Neg(x)))); }

inline void swiglu(const float* gate, const float* up, int64_t n, float* y) {
  for_each_vector(n, [=](auto at) HWY_ATTR {
    const Vec g = at.read(gate);
    at.write(hn::Mul(hn::Mul(g, sigmoid(g)), at.read(up)), y);
  });
}

inline void swiglu_backward(const float* gate, const float* up, const float* grad_y, int64_t n,
                            float* grad_gate, float* grad_up) {
  for_each_vector(n, [=](auto at) HWY_ATTR {
    const Vec g = at.read(gate);
    const Vec s = sigmoid(g);
    const Vec common = hn::Mul(at.read(grad_y), s);
    const Vec slope = hn::MulAdd(g, hn::Sub(splat(1), s), splat(1));
    at.write(hn::Mul(hn::Mul(common, slope), at.read(up)), grad_gate);
    at.write(hn::Mul(common, g), grad_up);
  });
}

HWY_INLINE float inverse_rms(const float* x, float epsilon, int64_t n) {
  return 1 / std::sqrt(dot(x, x, n) / static_cast<float>(n) + epsilon);
}

inline void rms_norm(const float* x, const float* weight, float epsilon, int64_t n, float* y) {
  const float inverse = inverse_rms(x, epsilon, n);
  for_each_vector(n, [=](auto at) HWY_ATTR {
    at.write(hn::Mul(hn::Mul(at.read(x), splat(inverse)), at.read(weight)), y);
  });
}

inline void rms_norm_backward(const float* x, const float* weight, float epsilon,
                              const float* grad_y, int64_t n, float* grad_x, float* grad_weight) {
  const float inverse = inverse_rms(x, epsilon, n);
  const float along_x = sum_over(n, [=](auto at, Vec sum) HWY_ATTR {
    return hn::MulAdd(hn::Mul(at.read(grad_y), at.read(weight)), at.read(x), sum);
  });
  const float mean = along_x * inverse / static_cast<float>(n);
  for_each_vector(n, [=](auto at) HWY_ATTR {
    const Vec unit = hn::Mul(at.read(x), splat(inverse));
    const Vec grad = at.read(grad_y);
    const Vec across = hn::NegMulAdd(unit, splat(mean), hn::Mul(grad, at.read(weight)));
    at.write(hn::Mul(across, splat(inverse)), grad_x);
    at.write(hn::MulAdd(grad, unit, at.read(grad_weight)), grad_weight);
  });
}

inline void rotate(const float* x, const float* table, float sign, int64_t n, int64_t heads,
                   int64_t head_size, float* y) {
  for (int64_t head = 0; head < heads; ++head, x += head_size, y += head_size) {
    for_each_vector(n, [=](auto at) HWY_ATTR {
      const Vec cos = at.read(table);
      const Vec sin = hn::Mul(at.read(table + n), splat(sign));
      const Vec a = at.read(x);
      const Vec b = at.read(x + n);
      at.write(hn::NegMulAdd(b, sin, hn::Mul(a, cos)), y);
      at.write(hn::MulAdd(a, sin, hn::Mul(b, cos)), y + n);
    });
    for (int64_t i = 2 * n; i < head_size; ++i) y[i] = x[i];
  }
}

inline void adamw(const float* grad, const AdamWFactors& factors, int64_t n, float* weight,
                  float* first_moment, float* second_moment, float* update) {
  for_each_vector(n, [=, f = factors](auto at) HWY_ATTR {
    const Vec g = hn::Mul(at.read(grad), splat(f.grad));
    const Vec m = hn::MulAdd(at.read(first_moment), splat(f.beta1), hn::Mul(g, splat(f.rest1)));
    const Vec v =
        hn::MulAdd(at.read(second_moment), splat(f.beta2), hn::Mul(hn::Mul(g, splat(f.rest2)), g));
    const Vec direction = hn::Div(m, hn::MulAdd(hn::Sqrt(v), splat(f.unbias2), splat(f.epsilon)));
    const Vec w = at.read(weight);
    const Vec change = hn::MulAdd(direction, splat(f.step_size), hn::Mul(w, splat(f.decay)));
    at.write(m, first_moment);
    at.write(v, second_moment);
    if (update != nullptr) {
      at.write(change, update);
    } else {
      at.write(hn::Add(w, change), weight);
    }
  });
}

inline float max(const float* x, int64_t n) {
  const Vec largest = fold(
      n, splat(std::numeric_limits<float>::lowest()),
      [=](auto at, Vec so_far) HWY_ATTR { return hn::Max(at.read(x, -infinity), so_far); },
      [](Vec a, Vec b) HWY_ATTR { return hn::Max(a, b); });
  return hn::GetLane(hn::MaxOfLanes(Floats(), largest));
}

inline float sum_of_exp(const float* x, float shift, int64_t n) {
  return sum_over(n, [=](auto at, Vec sum) HWY_ATTR {
    return hn::Add(sum, exp(hn::Sub(at.read(x, -infinity), splat(shift))));
  });
}

inline float scaled_exp(const float* x, float shift, float factor, int64_t n, float* y) {
  return sum_over(n, [=](auto at, Vec sum) HWY_ATTR {
    const Vec value = exp(hn::Sub(at.read(x, -infinity), splat(shift)));
    at.write(hn::Mul(value, splat(factor)), y);
    return hn::Add(sum, value);
  });
}

inline void softmax_backward(const float* p, const float* grad_p, float mean, int64_t n,
                             float* grad_x) {
  for_each_vector(n, [=](auto at) HWY_ATTR {
    at.write(hn::Mul(at.read(p), hn::Sub(at.read(grad_p), splat(mean))), grad_x);
  });
}

}  // namespace rankscope::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
