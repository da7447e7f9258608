#include "kernels/fingerprint/row_kernels.h"

#include <hwy/detect_compiler_arch.h>

#include <algorithm>
#include <array>
#include <limits>

// The choice among these is made below, not by libhwy, which librankscope must not bring along.
#if !HWY_ARCH_X86_64
#define HWY_COMPILE_ONLY_STATIC
#endif
#undef HWY_DISABLED_TARGETS
// Vectors without a fixed size cannot be kept in arrays.
#define HWY_DISABLED_TARGETS                                                              \
  (HWY_SSSE3 | HWY_SSE4 | ((HWY_AVX3 - 1) & ~HWY_BASELINE_TARGETS) | HWY_SVE | HWY_SVE2 | \
   HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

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
constexpr size_t lanes = hn::MaxLanes(floats);
constexpr size_t block_parts = block_columns / lanes;

// Within these bounds on the largest value, squares and their sums stay normal floats.
constexpr float smallest_peak = 0x1p-40F;
constexpr float largest_squares = 0x1p100F;

// Where one shuffle can do it, that replaces widening and shifting.
HWY_INLINE FloatVec load_bf16(const uint16_t* from) {
#if HWY_TARGET == HWY_AVX3
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, Floats>(), from);
  const auto places = hn::ShiftLeft<16>(hn::Iota(words, 0));
  constexpr __mmask32 upper_halves = 0xaaaaaaaa;
  return hn::BitCast(floats, WordVec{_mm512_maskz_permutexvar_epi16(
                                 upper_halves, places.raw, _mm512_castsi256_si512(bits.raw))});
#elif HWY_TARGET == HWY_AVX2
  const auto bits = hn::LoadDup128(hn::Repartition<uint16_t, Floats>(), from);
  // Lane i takes two zeros, then bytes 2i and 2i + 1.
  const auto places =
      hn::Add(hn::Mul(hn::Iota(words, 0), hn::Set(words, 0x02020000)), hn::Set(words, 0x01008080));
  return hn::BitCast(floats, hn::TableLookupBytesOr0(bits, places));
#else
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, Floats>(), from);
  return hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
#endif
}

template <DType dtype>
HWY_INLINE FloatVec load(const void* row, size_t column) {
  if constexpr (dtype == DType::f32) {
    return hn::LoadU(floats, static_cast<const float*>(row) + column);
  } else if constexpr (dtype == DType::bf16) {
    return load_bf16(static_cast<const uint16_t*>(row) + column);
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
  for (size_t c = 0; c < panel.columns; c += lanes) {
    const auto hash = mix32(golden_steps(panel.first_column + c, keys::seed_low));
    hn::Store(weight(hash), floats, panel.weights + c);
    const auto factor = mix32(hn::Xor(hash, hn::Set(words, keys::seed_high)));
    hn::Store(hn::Or(factor, hn::Set(words, 1)), words, panel.hash_factors + c);
  }
  panel.hash_factors[panel.columns] = 0;
  std::fill_n(panel.column_sums, panel.columns, 0.0);
}

template <typename Integer>
void convert_integers(const void* row, size_t columns, float* out) {
  const auto* values = static_cast<const Integer*>(row);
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

HWY_INLINE bool is_within_bounds(FloatVec peak, FloatVec squares) {
  // NaN fails the first comparison too.
  return hn::AllTrue(floats, hn::Lt(squares, hn::Set(floats, largest_squares))) &&
         (!hn::AllTrue(floats, hn::Lt(peak, hn::Set(floats, smallest_peak))) ||
          hn::AllTrue(floats, hn::Eq(peak, hn::Zero(floats))));
}

template <DType dtype>
bool typed_row_fits(const void* row, size_t columns) {
  auto peak = hn::Zero(floats);
  auto squares = hn::Zero(floats);
  for (size_t c = 0; c < columns; c += lanes) {
    const auto x = load<dtype>(row, c);
    peak = hn::Max(peak, hn::Abs(x));
    squares = hn::Add(squares, hn::Mul(x, x));
  }
  return is_within_bounds(peak, squares);
}

bool fits_floats(DType dtype, const void* row, size_t columns) {
  if (dtype == DType::f32) return typed_row_fits<DType::f32>(row, columns);
  if (dtype == DType::bf16) return typed_row_fits<DType::bf16>(row, columns);
  return typed_row_fits<DType::f16>(row, columns);
}

bool is_sound(const TileSums& sums) {
  const auto peak = hn::Max(hn::Neg(hn::Load(floats, sums.min)), hn::Load(floats, sums.max));
  return is_within_bounds(peak, hn::Load(floats, sums.sum_of_squares));
}

HWY_INLINE WordVec count_zeros(WordVec counts, FloatVec x) {
  const auto is_zero = hn::RebindMask(words, hn::Eq(x, hn::Zero(floats)));
  if constexpr (HWY_TARGET == HWY_AVX3) {
    return hn::IfThenElse(is_zero, hn::Add(counts, hn::Set(words, 1)), counts);
  }
  return hn::Sub(counts, hn::VecFromMask(words, is_zero));
}

// Rows that are read together share the loads of their columns' keys and sums. Sixteen registers
// are too few for more than one.
constexpr size_t group_rows = HWY_TARGET == HWY_AVX3 ? 4 : 1;
constexpr size_t prefetch_bytes = 8192;

struct ColumnKeys {
  FloatVec weights;
  // Each in the even lanes.
  WordVec even_factors;
  WordVec odd_factors;
};

HWY_INLINE ColumnKeys load_column_keys(const Panel& panel, size_t at) {
  return {hn::Load(floats, panel.weights + at), hn::Load(words, panel.hash_factors + at),
          hn::LoadU(words, panel.hash_factors + at + 1)};
}

HWY_INLINE hn::Vec<Longs> hash_terms(FloatVec x, const ColumnKeys& column_keys) {
  const auto odd = hn::BitCast(words, hn::ShiftRight<32>(hn::BitCast(longs, x)));
  return hn::Add(hn::MulEven(hn::BitCast(words, x), column_keys.even_factors),
                 hn::MulEven(odd, column_keys.odd_factors));
}

// The keys of a group's blocks.
template <size_t count>
struct BlockKeys {
  alignas(64) float weights[count][panel_columns / block_columns];
  alignas(64) uint32_t bucket_bytes[count][panel_columns / block_columns];
};

// Starts each row's results with its own keys.
template <size_t count>
HWY_INLINE void make_keys(TileRow* rows, const Panel& panel, BlockKeys<count>& block_keys) {
  for (size_t r = 0; r < count; ++r) {
    const keys::RowKeys row_keys = keys::row_keys(rows[r].key);
    rows[r].hash = row_keys.hash_factor;
    rows[r].profile_weight = row_keys.profile_weight;
    for (size_t b = 0; b < panel.columns / block_columns; b += lanes) {
      const auto steps = golden_steps(panel.first_column / block_columns + b, row_keys.low);
      const auto hash = mix32(hn::Xor(steps, hn::Set(words, row_keys.high)));
      hn::Store(weight(hash), floats, block_keys.weights[r] + b);
      const auto bucket = hn::And(hash, hn::Set(words, keys::buckets - 1));
      static_assert(sizeof(TileSums::buckets[0]) == 1 << 6);
      hn::Store(hn::ShiftLeft<6>(bucket), words, block_keys.bucket_bytes[r] + b);
    }
  }
}

// `ahead` is the distance in bytes to the rows that will be read later.
template <DType dtype, size_t count>
HWY_INLINE void add_group(TileRow* rows, const BlockKeys<count>& block_keys, uintptr_t ahead,
                          const Panel& panel, TileSums& sums) {
  const size_t columns = panel.columns;
  const void* values[count];
  FloatVec projections[count];
  hn::Vec<Longs> hashes[count];
#pragma GCC unroll 4
  for (size_t r = 0; r < count; ++r) {
    values[r] = rows[r].values;
    projections[r] = hn::Zero(floats);
    hashes[r] = hn::Zero(longs);
  }
  auto min = hn::Load(floats, sums.min);
  auto max = hn::Load(floats, sums.max);
  auto zeros = hn::Load(words, sums.zeros);
  auto sum = hn::Zero(floats);
  auto squares = hn::Zero(floats);
  for (size_t block = 0; block < columns; block += block_columns) {
    // Summing each block apart keeps the rounding small, and the loop-carried chains short.
    auto block_sum = hn::Zero(floats);
    auto block_squares = hn::Zero(floats);
    FloatVec column_sums[block_parts];
    ColumnKeys column_keys[block_parts];
#pragma GCC unroll 4
    for (size_t r = 0; r < count; ++r) {
      const uintptr_t later = reinterpret_cast<uintptr_t>(values[r]) + ahead;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the tensor.
      __builtin_prefetch(reinterpret_cast<const void*>(later));
      auto* bucket = reinterpret_cast<float*>(reinterpret_cast<std::byte*>(sums.buckets) +
                                              block_keys.bucket_bytes[r][block / block_columns]);
      const auto block_weight = hn::Set(floats, block_keys.weights[r][block / block_columns]);
      auto block_projection = hn::Zero(floats);
#pragma GCC unroll 4
      for (size_t part = 0; part < block_parts; ++part, bucket += lanes) {
        const size_t at = block + part * lanes;
        if (r == 0) column_keys[part] = load_column_keys(panel, at);
        const auto x = load<dtype>(values[r], at);
        const bool first = r == 0 && part == 0;
        min = hn::Min(min, x);
        max = hn::Max(max, x);
        zeros = count_zeros(zeros, x);
        block_sum = first ? x : hn::Add(block_sum, x);
        block_squares = first ? hn::Mul(x, x) : hn::MulAdd(x, x, block_squares);
        hashes[r] = hn::Add(hashes[r], hash_terms(x, column_keys[part]));

        const auto keyed = hn::Mul(x, column_keys[part].weights);
        block_projection = part == 0 ? keyed : hn::Add(block_projection, keyed);
        column_sums[part] = r == 0 ? hn::Mul(keyed, block_weight)
                                   : hn::MulAdd(keyed, block_weight, column_sums[part]);
        hn::Store(hn::MulAdd(keyed, block_weight, hn::Load(floats, bucket)), floats, bucket);
        if (r + 1 == count) add_to(sums.columns + at, column_sums[part]);
      }
      projections[r] = hn::Add(projections[r], block_projection);
    }
    sum = hn::Add(sum, block_sum);
    squares = hn::Add(squares, block_squares);
    ahead += block_columns * size_of(dtype);
    // Or the compiler keeps an address for each row's prefetch, and runs out of registers.
    asm("" : "+r"(ahead));
  }
  hn::Store(min, floats, sums.min);
  hn::Store(max, floats, sums.max);
  hn::Store(zeros, words, sums.zeros);
  add_to(sums.sum, sum);
  add_to(sums.sum_of_squares, squares);
#pragma GCC unroll 4
  for (size_t r = 0; r < count; ++r) {
    rows[r].projection = hn::GetLane(hn::SumOfLanes(floats, projections[r]));
    rows[r].hash *= hn::GetLane(hn::SumOfLanes(longs, hashes[r]));
  }
}

// Returns the rows that fill no group. Keys are made a group early, since they take long to come.
template <DType dtype, size_t count>
std::span<TileRow> add_groups(std::span<TileRow> rows, uintptr_t ahead, const Panel& panel,
                              TileSums& sums) {
  if (rows.size() < count) return rows;
  BlockKeys<count> block_keys[2];
  make_keys(rows.data(), panel, block_keys[0]);
  for (size_t now = 0; rows.size() >= count; rows = rows.subspan(count), now ^= 1) {
    if (rows.size() >= 2 * count) make_keys(&rows[count], panel, block_keys[now ^ 1]);
    add_group<dtype>(rows.data(), block_keys[now], ahead, panel, sums);
  }
  return rows;
}

template <DType dtype>
void add_typed_rows(std::span<TileRow> rows, const Panel& panel, TileSums& sums) {
  // Later rows travel from memory meanwhile. That they are evenly spaced is only a guess.
  const size_t row_bytes = panel.columns * size_of(dtype);
  const uintptr_t step = rows.size() < 2 ? row_bytes
                                         : reinterpret_cast<uintptr_t>(rows[1].values) -
                                               reinterpret_cast<uintptr_t>(rows[0].values);
  const uintptr_t ahead = step * std::max<size_t>(group_rows, prefetch_bytes / row_bytes);
  add_groups<dtype, 1>(add_groups<dtype, group_rows>(rows, ahead, panel, sums), step, panel, sums);
}

void add_rows(DType dtype, std::span<TileRow> rows, const Panel& panel, TileSums& sums) {
  const auto add = dtype == DType::f32    ? add_typed_rows<DType::f32>
                   : dtype == DType::bf16 ? add_typed_rows<DType::bf16>
                                          : add_typed_rows<DType::f16>;
  add(rows, panel, sums);
}

// Also clears the terms.
HWY_INLINE void move_to_doubles(float* terms, size_t count, double* sums) {
  constexpr hn::Repartition<double, Floats> doubles;
  constexpr hn::Half<Floats> half;
  for (size_t i = 0; i < count; i += hn::Lanes(doubles)) {
    const auto wide = hn::PromoteTo(doubles, hn::Load(half, terms + i));
    hn::StoreU(hn::Add(hn::LoadU(doubles, sums + i), wide), doubles, sums + i);
    hn::Store(hn::Zero(half), half, terms + i);
  }
}

void fold(TileSums& sums, Panel& panel, double* sketch) {
  for (size_t first = 0; first < sketch_width; first += block_columns) {
    FloatVec group[block_parts];
    std::fill_n(group, block_parts, hn::Zero(floats));
#pragma GCC unroll 16
    for (size_t rotation = 0; rotation < block_columns; ++rotation) {
      // Each part is rotated within itself. The lanes that wrap around belong to the part after.
      const size_t shift = rotation % lanes;
      const auto from =
          hn::And(hn::Sub(hn::Iota(ints, 0), hn::Set(ints, static_cast<int32_t>(shift))),
                  hn::Set(ints, lanes - 1));
      FloatVec turned[block_parts];
#pragma GCC unroll 4
      for (size_t part = 0; part < block_parts; ++part) {
        float* terms = sums.buckets[first + rotation] + part * lanes;
        turned[(part + rotation / lanes) % block_parts] =
            hn::TableLookupLanes(hn::Load(floats, terms), hn::IndicesFromVec(floats, from));
        hn::Store(hn::Zero(floats), floats, terms);
      }
#pragma GCC unroll 4
      for (size_t part = 0; part < block_parts; ++part) {
        group[part] =
            hn::Add(group[part],
                    hn::IfThenElse(hn::FirstN(floats, shift),
                                   turned[(part + block_parts - 1) % block_parts], turned[part]));
      }
    }
    alignas(64) float line[block_columns];
    for (size_t part = 0; part < block_parts; ++part)
      hn::Store(group[part], floats, line + part * lanes);
    move_to_doubles(line, block_columns, sketch + first);
  }
  move_to_doubles(sums.columns, panel.columns, panel.column_sums);
}

}  // namespace

void append_kernels(const char* name, RowKernels*& end) {
  *end++ = {name,     group_rows,  fill_panel, integers_to_floats,
            add_rows, fits_floats, is_sound,   fold};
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
