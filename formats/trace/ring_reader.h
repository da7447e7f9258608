// Recovers the records that a process left in a ring.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

#include "formats/trace/chunk.h"

namespace rankscope::trace {

// Consecutive intact records.
struct RecoveredRun {
  uint64_t begin = 0;
  uint64_t end = 0;
  ChunkBuilder chunk;
};

// A copy of what a ring held at one moment. Take it before scanning the segments: then whatever a
// running process overwrites during the copy is in a segment by the time of the scan.
struct RingSnapshot {
  std::filesystem::path path;
  uint64_t process_id = 0;
  uint32_t rank = 0;
  uint32_t stream = 0;
  // Where the stream ends; empty if that word is damaged.
  std::optional<uint64_t> head;
  uint64_t heartbeat_unix_ns = 0;
  uint64_t own_position = 0;
  uint64_t thread_rings = 0;
  std::vector<std::pair<uint32_t, uint64_t>> lost;  // cause and count
  bool has_damaged_word = false;
  // The stream's bytes from position `begin`.
  uint64_t begin = 0;
  Bytes bytes;

  // The intact records at and after a position.
  [[nodiscard]] std::vector<RecoveredRun> recover(uint64_t from) const;
};

// Empty for an empty file, which is a ring that is being created. Throws InputError for a newer
// major version, and std::runtime_error if the file cannot be read or its header is damaged.
std::optional<RingSnapshot> snapshot_ring(const std::filesystem::path& path);

}  // namespace rankscope::trace
