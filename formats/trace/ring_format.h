// The bytes of a ring file, which holds records until they reach a segment. See
// docs/trace-format.md.
#pragma once

#include <xxhash.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "formats/trace/chunk.h"

namespace rankscope::trace {

inline constexpr std::array<uint8_t, 8> ring_marker = {0x89, 'R', 'S', 'R', 'G', '\r', '\n', 0x1a};
inline constexpr uint64_t max_ring_bytes = uint64_t{1} << 30;
inline constexpr size_t loss_cause_slots = 16;

// The one ring that every running process has. It holds the heartbeat, losses that belong to no
// thread, and deaths by signal. It is never drained, so its records can be taken back.
inline constexpr uint32_t process_stream = 1000;

// A word that changes while the process runs cannot sit under a hash, since the process may be
// killed between the two stores. So it holds 56 bits of value and its own check byte.
constexpr uint64_t guard(uint64_t value) {
  value &= (uint64_t{1} << 56) - 1;
  uint64_t check = value ^ value >> 32;
  check ^= check >> 16;
  check ^= check >> 8;
  return value | (check ^ 0xa5) << 56;
}

constexpr std::optional<uint64_t> unguard(uint64_t word) {
  if (guard(word) != word) return std::nullopt;
  return word & ((uint64_t{1} << 56) - 1);
}

// Every major version keeps `marker`, `major` and `hash`.
struct RingHeader {
  std::array<uint8_t, 8> marker = ring_marker;
  uint16_t major = format_major;
  uint16_t reserved = 0;
  uint32_t data_offset = 0;
  uint64_t capacity = 0;
  uint64_t process_id = 0;
  uint32_t rank = 0;
  uint32_t stream = 0;
  uint64_t hash = 0;  // of the fields above

  // The rest are guarded words.
  uint64_t head = guard(0);  // the stream position after the last record
  uint64_t tail = guard(0);  // all before this position is in segments
  uint64_t heartbeat_unix_us = guard(0);
  uint64_t own_position = guard(0);               // how much of stream 0 is in segments
  uint64_t thread_rings = guard(0);               // streams 1 to this have a ring
  std::array<uint64_t, loss_cause_slots> lost{};  // by LossCause
};
static_assert(sizeof(RingHeader) == 216);

inline uint64_t hash_ring_header(const RingHeader& header) {
  return hash_bytes({reinterpret_cast<const uint8_t*>(&header), offsetof(RingHeader, hash)});
}

// A frame is a commit word, a record, and padding up to a multiple of the word's size.
inline constexpr size_t commit_bytes = 8;

constexpr uint64_t frame_bytes(uint64_t record_bytes) {
  return commit_bytes + (record_bytes + commit_bytes - 1) / commit_bytes * commit_bytes;
}

// The position enters the checksum, so that a frame left from an earlier lap is not taken for new.
inline uint64_t commit_word(uint64_t position, ByteSpan record) {
  const uint64_t hash = XXH3_64bits(record.data(), record.size()) + position * 0x9e3779b97f4a7c15;
  return (hash & 0xffffffff00000000) | record.size();
}

// What the frame at the start of `bytes` claims as its record. Empty if that cannot be.
inline ByteSpan claimed_record(ByteSpan bytes) {
  if (bytes.size() < commit_bytes) return {};
  uint32_t size = 0;
  std::memcpy(&size, bytes.data(), sizeof size);
  if (size > max_record_bytes || frame_bytes(size) > bytes.size()) return {};
  return bytes.subspan(commit_bytes, size);
}

// The record of the frame at the start of `bytes`. Empty unless the frame is intact.
inline ByteSpan committed_record(ByteSpan bytes, uint64_t position) {
  const ByteSpan record = claimed_record(bytes);
  if (record.empty()) return {};
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), sizeof word);
  return word == commit_word(position, record) ? record : ByteSpan();
}

}  // namespace rankscope::trace
