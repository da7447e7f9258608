// The narrow float formats, by their bits. Narrowing rounds to nearest even and keeps NaN and Inf.
// Everything is constexpr so that CUDA kernels can call it, and nothing computes with a subnormal
// fp32, which a recorded job may have set to flush to zero.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace rankscope {

struct FloatFormat {
  double epsilon;  // the gap between 1 and the next value
  double largest;
};

inline constexpr FloatFormat f64_format{0x1p-52, std::numeric_limits<double>::max()};
inline constexpr FloatFormat f32_format{0x1p-23, std::numeric_limits<float>::max()};
inline constexpr FloatFormat bf16_format{0x1p-7, 0x1.fep127};
inline constexpr FloatFormat f16_format{0x1p-10, 65504};
inline constexpr FloatFormat f8_e4m3_format{0x1p-3, 448};
inline constexpr FloatFormat f8_e5m2_format{0x1p-2, 57344};

constexpr float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr float from_f16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  // The exponent's bias goes from 15 to 127, and Inf and NaN keep an exponent of all ones.
  const uint32_t rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  const float value = magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F
                                        : std::bit_cast<float>((magnitude << 13) + (rebias << 23));
  return (bits & 0x8000) != 0 ? -value : value;
}

// The upper byte of an fp16.
constexpr float from_f8_e5m2(uint8_t bits) { return from_f16(bits << 8); }

// It has no Inf, and only one code of each sign is NaN. Its bias is 8 below fp16's.
constexpr float from_f8_e4m3(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7fU;
  return from_f16((bits & 0x80U) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7)) * 0x1p8F;
}

constexpr uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr uint16_t to_f16(float value) {
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  const auto magnitude = std::bit_cast<float>(bits);
  if (bits > 0x7f800000) return sign | 0x7e00;
  if (magnitude >= 65520.0F) return sign | 0x7c00;
  // Next to 0.5, fp32 has the spacing of fp16's subnormals, so the addition does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7ff);
  return sign | ((bits - ((127U - 15) << 23) + 0xfff + ((bits >> 13) & 1)) >> 13);
}

}  // namespace rankscope
