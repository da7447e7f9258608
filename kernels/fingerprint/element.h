// Decodes one element of any dtype, for the fingerprint's exact scalar path.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "kernels/core/dtype.h"

#ifdef __CUDACC__
#define RANKSCOPE_ANYWHERE __host__ __device__
#else
#define RANKSCOPE_ANYWHERE
#endif

namespace rankscope::kernels {

inline constexpr uint32_t nan_word = 0x7fc00000;

struct Element {
  double value;
  // What the hash sees: the value's bits as a float if it is exactly one, or else as 64 bits.
  uint64_t word;
};

namespace element_detail {

template <typename T>
RANKSCOPE_ANYWHERE T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

RANKSCOPE_ANYWHERE inline Element from_real(double value) {
  // NaN payloads differ between devices and carry no information.
  if (std::isnan(value)) return {value, nan_word};
  const auto narrow = static_cast<float>(value);
  if (narrow == value) return {value, std::bit_cast<uint32_t>(narrow)};
  return {value, std::bit_cast<uint64_t>(value)};
}

RANKSCOPE_ANYWHERE inline Element from_integer(int64_t value) {
  constexpr int64_t exact = int64_t{1} << 24;
  if (value >= -exact && value <= exact) return from_real(static_cast<double>(value));
  // Moved out of the 32-bit range, where it could pass for a float's bits.
  return {static_cast<double>(value), static_cast<uint64_t>(value) ^ (uint64_t{1} << 62)};
}

// `ieee` formats keep their top exponent for Inf and NaN. E4M3 gives up only one code, to NaN.
RANKSCOPE_ANYWHERE inline double small_float(uint32_t bits, int exponent_bits, int fraction_bits,
                                             bool ieee) {
  const uint32_t top_exponent = (1U << exponent_bits) - 1;
  const uint32_t top_fraction = (1U << fraction_bits) - 1;
  const uint32_t exponent = (bits >> fraction_bits) & top_exponent;
  const uint32_t fraction = bits & top_fraction;
  const int shift = 1 - static_cast<int>(top_exponent / 2) - fraction_bits;
  double size = 0;
  if (exponent == top_exponent && (ieee || fraction == top_fraction)) {
    size = ieee && fraction == 0 ? std::numeric_limits<double>::infinity()
                                 : std::numeric_limits<double>::quiet_NaN();
  } else if (exponent == 0) {
    size = std::ldexp(static_cast<double>(fraction), shift);
  } else {
    size = std::ldexp(fraction + top_fraction + 1.0, shift + static_cast<int>(exponent) - 1);
  }
  return (bits >> (exponent_bits + fraction_bits)) != 0 ? -size : size;
}

}  // namespace element_detail

RANKSCOPE_ANYWHERE inline Element load_element(DType dtype, const std::byte* at) {
  using namespace element_detail;
  switch (dtype) {
    case DType::f32:
      return from_real(load<float>(at));
    case DType::bf16:
      return from_real(std::bit_cast<float>(uint32_t{load<uint16_t>(at)} << 16));
    case DType::f16:
      return from_real(small_float(load<uint16_t>(at), 5, 10, true));
    case DType::f64:
      return from_real(load<double>(at));
    case DType::f8_e4m3:
      return from_real(small_float(load<uint8_t>(at), 4, 3, false));
    case DType::f8_e5m2:
      return from_real(small_float(load<uint8_t>(at), 5, 2, true));
    case DType::i8:
      return from_integer(load<int8_t>(at));
    case DType::u8:
    case DType::boolean:
      return from_integer(load<uint8_t>(at));
    case DType::i16:
      return from_integer(load<int16_t>(at));
    case DType::u16:
      return from_integer(load<uint16_t>(at));
    case DType::i32:
      return from_integer(load<int32_t>(at));
    case DType::u32:
      return from_integer(load<uint32_t>(at));
    case DType::i64:
      return from_integer(load<int64_t>(at));
  }
  return {0, 0};
}

}  // namespace rankscope::kernels
