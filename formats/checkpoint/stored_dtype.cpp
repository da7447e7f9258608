#include "formats/checkpoint/stored_dtype.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace rankscope::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

float from_f32(float value) { return value; }
float from_f64(double value) { return static_cast<float>(value); }
float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float from_f16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  float value = 0;
  if (magnitude < 0x400) {
    value = static_cast<float>(magnitude) * 0x1p-24F;
  } else {
    const uint32_t bias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
    value = std::bit_cast<float>((magnitude << 13) + (bias << 23));
  }
  return (bits & 0x8000) != 0 ? -value : value;
}

uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

uint16_t to_bf16(float value) {
  return std::isnan(value) ? 0x7fc0 : round_off(std::bit_cast<uint32_t>(value), 16);
}

uint16_t to_f16(float value) {
  if (std::isnan(value)) return 0x7e00;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (magnitude >= 65520) return sign | 0x7c00;
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  return sign | (round_off(std::bit_cast<uint32_t>(magnitude), 13) - ((127 - 15) << 10));
}

template <typename Stored, float (*convert)(Stored)>
void widen(const char* from, std::span<float> to) {
  for (size_t i = 0; i < to.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, from + i * sizeof stored, sizeof stored);
    to[i] = convert(stored);
  }
}

template <auto convert>
void narrow(std::span<const float> from, char* to) {
  for (size_t i = 0; i < from.size(); ++i) {
    const auto stored = convert(from[i]);
    std::memcpy(to + i * sizeof stored, &stored, sizeof stored);
  }
}

constexpr StoredDtype dtypes[] = {
    {"F32", 4, widen<float, from_f32>, narrow<from_f32>},
    {"BF16", 2, widen<uint16_t, from_bf16>, narrow<to_bf16>},
    {"F16", 2, widen<uint16_t, from_f16>, narrow<to_f16>},
    {"F64", 8, widen<double, from_f64>},
    {"F8_E4M3", 1},
    {"F8_E5M2", 1},
    {"F8_E8M0", 1},
    {"BOOL", 1},
    {"I8", 1},
    {"U8", 1},
    {"I16", 2},
    {"U16", 2},
    {"I32", 4},
    {"U32", 4},
    {"I64", 8},
    {"U64", 8},
};

}  // namespace

const StoredDtype* find_stored_dtype(std::string_view name) {
  for (const StoredDtype& dtype : dtypes) {
    if (dtype.name == name) return &dtype;
  }
  return nullptr;
}

}  // namespace rankscope::checkpoint
