#include <bit>
#include <cstring>

#include "formats/base/floats.h"
#include "formats/checkpoint/safetensors.h"

namespace rankscope::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

float from_f32(float value) { return value; }
float from_f64(double value) { return static_cast<float>(value); }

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
