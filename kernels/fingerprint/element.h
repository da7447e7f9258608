// Decodes one element of any dtype, for the fingerprint's exact scalar path.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "formats/base/floats.h"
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

}  // namespace element_detail

RANKSCOPE_ANYWHERE inline Element load_element(DType dtype, const std::byte* at) {
  using namespace element_detail;
  switch (dtype) {
    case DType::f32:
      return from_real(load<float>(at));
    case DType::bf16:
      return from_real(from_bf16(load<uint16_t>(at)));
    case DType::f16:
      return from_real(from_f16(load<uint16_t>(at)));
    case DType::f64:
      return from_real(load<double>(at));
    case DType::f8_e4m3:
      return from_real(from_f8_e4m3(load<uint8_t>(at)));
    case DType::f8_e5m2:
      return from_real(from_f8_e5m2(load<uint8_t>(at)));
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
