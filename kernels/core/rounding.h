#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

// Conversions of single values to and from the 16-bit floats: to nearest even, keeping NaN and Inf.

namespace rankscope::kernels {

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

inline float from_f16(uint16_t bits) {
  const uint32_t magnitude = uint32_t{bits & 0x7fffU} << 13;
  // The product moves the exponent's bias, and normalises a subnormal on the way.
  const float value = magnitude >= 0x0f800000 ? std::bit_cast<float>(magnitude | 0x7f800000)
                                              : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -value : value;
}

inline uint16_t to_f16(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520.0F) return sign | 0x7c00;
  // Next to 0.5, fp32 has the spacing of fp16's subnormals, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - (112U << 23);
  return sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13);
}

}  // namespace rankscope::kernels
