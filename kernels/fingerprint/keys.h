// The pseudo-random keys of sketch version 1. Every back end must derive exactly these.
#pragma once

#include <cstdint>

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::kernels::keys {

inline constexpr size_t block_columns = 16;
// A bucket is a group of 16 sketch lanes together with a rotation within it.
inline constexpr size_t buckets = 256;

inline constexpr uint32_t golden = 0x9e3779b1;
inline constexpr uint32_t mix_first = 0x85ebca6b;
inline constexpr uint32_t mix_second = 0xc2b2ae35;
inline constexpr auto seed_low = static_cast<uint32_t>(sketch_seed);
inline constexpr auto seed_high = static_cast<uint32_t>(sketch_seed >> 32);

// Weights are uniform in +-[0.74, 1.24): their mean square is 1, and each is an exact float. Were
// they all +-1, two equal errors would cancel half of the time.
inline constexpr float weight_base = 758.0F / 1024;
inline constexpr float weight_unit = 0x1p-23F;
inline constexpr uint32_t weight_mask = 0x3fffff;
inline constexpr uint32_t sign_bit = 0x80000000;

constexpr uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * mix_first;
  x = (x ^ (x >> 13)) * mix_second;
  return x ^ (x >> 16);
}

constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Leaves the low 8 bits to the bucket.
constexpr float weight(uint32_t hash) {
  const float size = weight_base + static_cast<float>((hash >> 8) & weight_mask) * weight_unit;
  // Without a branch, which no processor could predict.
  return size * static_cast<float>(1 - 2 * static_cast<int32_t>(hash >> 31));
}

struct RowKeys {
  uint32_t low;
  uint32_t high;
  float profile_weight;
  uint64_t hash_factor;
};

constexpr RowKeys row_keys(uint64_t row) {
  const uint64_t first = mix64(row + sketch_seed);
  const uint64_t second = mix64(first + 1);
  return {static_cast<uint32_t>(first), static_cast<uint32_t>(first >> 32),
          weight(static_cast<uint32_t>(second >> 32)), second | 1};
}

constexpr uint32_t block_hash(const RowKeys& row, uint64_t block) {
  return mix32((row.low + static_cast<uint32_t>(block) * golden) ^ row.high);
}

constexpr size_t sketch_lane(size_t bucket, uint64_t column) {
  return (bucket & 0xf0) | ((bucket + column) & 0xf);
}

constexpr uint32_t column_hash(uint64_t column) {
  return mix32(static_cast<uint32_t>(column) * golden + seed_low);
}

constexpr float column_weight(uint64_t column) { return weight(column_hash(column)); }

// Odd, like the row's factor, so that changing one element always changes the hash.
constexpr uint32_t column_hash_factor(uint64_t column) {
  return mix32(column_hash(column) ^ seed_high) | 1;
}

}  // namespace rankscope::kernels::keys
