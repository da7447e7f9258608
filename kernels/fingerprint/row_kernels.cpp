#include "kernels/fingerprint/row_kernels.h"

#include <hwy/detect_compiler_arch.h>

#include <array>
#include <limits>

// The choice among these is made below, not by libhwy, which librankscope must not bring along.
#if !HWY_ARCH_X86_64
#define HWY_COMPILE_ONLY_STATIC
#endif
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | ((HWY_AVX3 - 1) & ~HWY_BASELINE_TARGETS))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fingerprint/row_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace rankscope::kernels::HWY_NAMESPACE {
// Highway's one-lane fallback lacks operations used here. The scalar path serves such a processor.
#if HWY_TARGET != HWY_SCALAR
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using keys::block_columns;

using Floats = hn::CappedTag<float, block_columns>;
using Words = hn::RebindToUnsigned<Floats>;
using Ints = hn::RebindToSigned<Floats>;
using Longs = hn::Repartition<uint64_t, Floats>;
using FloatVec = hn::Vec<Floats>;
using WordVec = hn::Vec<Words>;
constexpr Floats floats;
constexpr Words words;
constexpr Ints ints;
constexpr Longs longs;

// Within these bounds on a row's largest value, squares and their sums stay normal floats.
constexpr float smallest_peak = 0x1p-40F;
constexpr float largest_squares = 0x1p100F;

template <DType dtype>
HWY_INLINE FloatVec load(const void* row, size_t column) {
  if constexpr (dtype == DType::f32) {
    return hn::LoadU(floats, static_cast<const float*>(row) + column);
  } else if constexpr (dtype == DType::bf16) {
    const auto bits =
        hn::LoadU(hn::Rebind<uint16_t, Floats>(), static_cast<const uint16_t*>(row) + column);
    return hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
  } else {
    const auto x =
        hn::PromoteTo(floats, hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(),
                                        static_cast<const hwy::float16_t*>(row) + column));
    if constexpr (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3) return x;
    // Without the instruction, Highway turns Inf and NaN into numbers above fp16's range.
    return hn::IfThenElse(hn::Lt(hn::Abs(x), hn::Set(floats, 65536)), x, hn::NaN(floats));
  }
}

HWY_INLINE WordVec mix32(WordVec x) {
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(words, keys::mix_first));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), hn::Set(words, keys::mix_second));
  return hn::Xor(x, hn::ShiftRight<16>(x));
}

HWY_INLINE FloatVec weight(WordVec hash) {
  const auto steps = hn::And(hn::ShiftRight<8>(hash), hn::Set(words, keys::weight_mask));
  const auto size =
      hn::MulAdd(hn::ConvertTo(floats, hn::BitCast(ints, steps)),
                 hn::Set(floats, keys::weight_unit), hn::Set(floats, keys::weight_base));
  return hn::Or(size, hn::BitCast(floats, hn::And(hash, hn::Set(words, keys::sign_bit))));
}

// offset + golden * (first, first + 1, ...)
HWY_INLINE WordVec golden_steps(uint64_t first, uint32_t offset) {
  const auto counts = hn::Add(hn::Iota(words, 0), hn::Set(words, static_cast<uint32_t>(first)));
  return hn::Add(hn::Mul(counts, hn::Set(words, keys::golden)), hn::Set(words, offset));
}

HWY_INLINE void add_to(float* sums, FloatVec values) {
  hn::Store(hn::Add(hn::Load(floats, sums), values), floats, sums);
}

void fill_panel(Panel& panel) {
  for (size_t c = 0; c < panel.columns; c += hn::Lanes(floats)) {
    const auto hash = mix32(golden_steps(panel.first_column + c, keys::seed_low));
    hn::Store(weight(hash), floats, panel.weights + c);
    const auto factor = mix32(hn::Xor(hash, hn::Set(words, keys::seed_high)));
    hn::Store(hn::Or(factor, hn::Set(words, 1)), words, panel.hash_factors + c);
  }
  panel.hash_factors[panel.columns] = 0;
}

template <typename Integer>
void convert_integers(const void* row, size_t columns, float* out) {
  const auto* values = static_cast<const Integer*>(row);
  const size_t lanes = hn::Lanes(floats);
  const auto too_large = hn::Set(ints, std::numeric_limits<int32_t>::max());
  for (size_t c = 0; c < columns; c += lanes) {
    auto narrow = hn::Zero(ints);
    if constexpr (sizeof(Integer) == 8) {
      const auto* halves = reinterpret_cast<const int32_t*>(values + c);
      const auto first = hn::LoadU(ints, halves);
      const auto second = hn::LoadU(ints, halves + lanes);
      const auto low = hn::ConcatEven(ints, second, first);
      const auto fits = hn::Eq(hn::ConcatOdd(ints, second, first), hn::ShiftRight<31>(low));
      narrow = hn::IfThenElse(fits, low, too_large);
    } else if constexpr (std::is_same_v<Integer, uint32_t>) {
      const auto capped = hn::Min(hn::LoadU(words, values + c), hn::BitCast(words, too_large));
      narrow = hn::BitCast(ints, capped);
    } else if constexpr (sizeof(Integer) == 4) {
      narrow = hn::LoadU(ints, values + c);
    } else {
      narrow = hn::PromoteTo(ints, hn::LoadU(hn::Rebind<Integer, Floats>(), values + c));
    }
    const auto real = hn::ConvertTo(floats, narrow);
    const auto exact = hn::Lt(hn::Abs(real), hn::Set(floats, 0x1p24F));
    hn::StoreU(hn::IfThenElse(exact, real, hn::NaN(floats)), floats, out + c);
  }
}

void integers_to_floats(DType dtype, const void* row, size_t columns, float* out) {
  switch (dtype) {
    case DType::i8:
      return convert_integers<int8_t>(row, columns, out);
    case DType::i16:
      return convert_integers<int16_t>(row, columns, out);
    case DType::u16:
      return convert_integers<uint16_t>(row, columns, out);
    case DType::i32:
      return convert_integers<int32_t>(row, columns, out);
    case DType::u32:
      return convert_integers<uint32_t>(row, columns, out);
    case DType::i64:
      return convert_integers<int64_t>(row, columns, out);
    default:
      return convert_integers<uint8_t>(row, columns, out);
  }
}

// Brings the row into the cache, and finds out whether floats can sum it.
template <DType dtype>
HWY_INLINE bool add_statistics(const void* row, size_t columns, PanelSums& sums) {
  const size_t lanes = hn::Lanes(floats);
  const auto zero = hn::Zero(floats);
  auto min = load<dtype>(row, 0);
  auto max = min;
  auto sum = zero;
  auto squares = zero;
  auto zeros = hn::Zero(words);
  for (size_t block = 0; block < columns; block += block_columns) {
    // Summing each block apart keeps the loop-carried chains short.
    auto block_sum = zero;
    auto block_squares = zero;
    HWY_UNROLL(4)
    for (size_t c = 0; c < block_columns; c += lanes) {
      const auto x = load<dtype>(row, block + c);
      min = hn::Min(min, x);
      max = hn::Max(max, x);
      block_sum = c == 0 ? x : hn::Add(block_sum, x);
      block_squares = c == 0 ? hn::Mul(x, x) : hn::MulAdd(x, x, block_squares);
      zeros = hn::Sub(zeros, hn::BitCast(words, hn::VecFromMask(floats, hn::Eq(x, zero))));
    }
    sum = hn::Add(sum, block_sum);
    squares = hn::Add(squares, block_squares);
  }
  // NaN fails this comparison too.
  if (!hn::AllTrue(floats, hn::Lt(squares, hn::Set(floats, largest_squares)))) return false;
  const auto peak = hn::Max(hn::Abs(min), hn::Abs(max));
  if (hn::AllTrue(floats, hn::Lt(peak, hn::Set(floats, smallest_peak))) &&
      !hn::AllTrue(floats, hn::Eq(peak, zero))) {
    return false;
  }
  hn::Store(hn::Min(hn::Load(floats, sums.min), min), floats, sums.min);
  hn::Store(hn::Max(hn::Load(floats, sums.max), max), floats, sums.max);
  add_to(sums.sum, sum);
  add_to(sums.sum_of_squares, squares);
  hn::Store(hn::Add(hn::Load(words, sums.zeros), zeros), words, sums.zeros);
  return true;
}

template <DType dtype>
bool add_typed_row(const void* row, const void* next_row, const Panel& panel,
                   const keys::RowKeys& row_keys, PanelSums& sums, RowSums& result) {
  const size_t lanes = hn::Lanes(floats);
  const size_t blocks = panel.columns / block_columns;
  if (!add_statistics<dtype>(row, panel.columns, sums)) return false;

  alignas(64) float block_weights[panel_columns / block_columns];
  alignas(64) uint32_t buckets[panel_columns / block_columns];
  for (size_t b = 0; b < blocks; b += lanes) {
    const auto steps = golden_steps(panel.first_column / block_columns + b, row_keys.low);
    const auto hash = mix32(hn::Xor(steps, hn::Set(words, row_keys.high)));
    hn::Store(weight(hash), floats, block_weights + b);
    hn::Store(hn::And(hash, hn::Set(words, keys::buckets - 1)), words, buckets + b);
  }

  auto projection = hn::Zero(floats);
  auto hash = hn::Zero(longs);
  for (size_t b = 0; b < blocks; ++b) {
    const size_t block = b * block_columns;
    // The next row travels from memory while this one is worked on.
    __builtin_prefetch(static_cast<const char*>(next_row) + block * size_of(dtype), 0, 2);
    const auto block_weight = hn::Set(floats, block_weights[b]);
    float* bucket = sums.buckets[buckets[b]];
    auto block_projection = hn::Zero(floats);
    HWY_UNROLL(4)
    for (size_t c = 0; c < block_columns; c += lanes) {
      const size_t at = block + c;
      const auto x = load<dtype>(row, at);
      const auto keyed = hn::Mul(x, hn::Load(floats, panel.weights + at));
      block_projection = c == 0 ? keyed : hn::Add(block_projection, keyed);
      hn::Store(hn::MulAdd(keyed, block_weight, hn::Load(floats, bucket + c)), floats, bucket + c);
      hn::Store(hn::MulAdd(keyed, block_weight, hn::Load(floats, sums.columns + at)), floats,
                sums.columns + at);
      const auto odd = hn::BitCast(words, hn::ShiftRight<32>(hn::BitCast(longs, x)));
      const auto even_terms =
          hn::MulEven(hn::BitCast(words, x), hn::Load(words, panel.hash_factors + at));
      const auto odd_terms = hn::MulEven(odd, hn::LoadU(words, panel.hash_factors + at + 1));
      hash = hn::Add(hash, hn::Add(even_terms, odd_terms));
    }
    projection = hn::Add(projection, block_projection);
  }
  result.projection = hn::GetLane(hn::SumOfLanes(floats, projection));
  result.hash = hn::GetLane(hn::SumOfLanes(longs, hash));
  return true;
}

bool add_row(DType dtype, const void* row, const void* next_row, const Panel& panel,
             const keys::RowKeys& row_keys, PanelSums& sums, RowSums& result) {
  const auto add = dtype == DType::f32    ? add_typed_row<DType::f32>
                   : dtype == DType::bf16 ? add_typed_row<DType::bf16>
                                          : add_typed_row<DType::f16>;
  return add(row, next_row, panel, row_keys, sums, result);
}

template <DType dtype>
bool is_typed_row_finite(const void* row, size_t columns) {
  // Inf and NaN are the only values whose product with zero is not zero.
  auto products = hn::Zero(floats);
  for (size_t c = 0; c < columns; c += hn::Lanes(floats)) {
    products = hn::Or(products, hn::Mul(load<dtype>(row, c), hn::Zero(floats)));
  }
  return hn::AllTrue(floats, hn::Eq(products, hn::Zero(floats)));
}

bool is_finite(DType dtype, const void* row, size_t columns) {
  if (dtype == DType::f32) return is_typed_row_finite<DType::f32>(row, columns);
  if (dtype == DType::bf16) return is_typed_row_finite<DType::bf16>(row, columns);
  return is_typed_row_finite<DType::f16>(row, columns);
}

void fold_buckets(PanelSums& sums, double* sketch) {
  constexpr size_t groups = sketch_width / block_columns;
  // Rotating is an offset store into a line of twice the width, whose halves are then added. Groups
  // are the inner loop so that no load overlaps the store just before it.
  alignas(64) float lines[groups][2 * block_columns] = {};
  for (size_t rotation = 0; rotation < block_columns; ++rotation) {
    for (size_t group = 0; group < groups; ++group) {
      float* bucket = sums.buckets[group * block_columns + rotation];
      for (size_t c = 0; c < block_columns; c += hn::Lanes(floats)) {
        float* line = lines[group] + rotation + c;
        hn::StoreU(hn::Add(hn::LoadU(floats, line), hn::Load(floats, bucket + c)), floats, line);
        hn::Store(hn::Zero(floats), floats, bucket + c);
      }
    }
  }
  for (size_t group = 0; group < groups; ++group) {
    for (size_t c = 0; c < block_columns; ++c) {
      sketch[group * block_columns + c] +=
          static_cast<double>(lines[group][c]) + lines[group][block_columns + c];
    }
  }
}

}  // namespace

void append_kernels(const char* name, RowKernels*& end) {
  *end++ = {name, fill_panel, integers_to_floats, add_row, is_finite, fold_buckets};
}
#else
void append_kernels(const char* /*name*/, RowKernels*& /*end*/) {}
#endif
}  // namespace rankscope::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankscope::kernels {
namespace {

struct SupportedKernels {
  std::array<RowKernels, 3> table{};
  RowKernels* end = table.data();

  SupportedKernels() {
#if HWY_ARCH_X86_64
    __builtin_cpu_init();
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                      __builtin_cpu_supports("bmi2");
#if HWY_TARGETS & HWY_AVX3
    if (avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      N_AVX3::append_kernels("avx512", end);
    }
#endif
#if HWY_TARGETS & HWY_AVX2
    if (avx2) N_AVX2::append_kernels("avx2", end);
#endif
#endif
    HWY_STATIC_DISPATCH(append_kernels)("baseline", end);
  }
};

}  // namespace

std::span<const RowKernels> supported_row_kernels() {
  static const SupportedKernels supported;
  return {supported.table.data(), supported.end};
}

}  // namespace rankscope::kernels
#endif
