#include "formats/trace/ring_reader.h"

#include <algorithm>
#include <stdexcept>

#include "formats/trace/file.h"
#include "formats/trace/ring_format.h"
#include "formats/trace/segment_scanner.h"

namespace rankscope::trace {
namespace {

// Searching for the next intact frame hashes whatever looks like one, which could take quadratic
// time. The search gives up after hashing this many times the ring's content.
constexpr uint64_t search_effort = 64;

RingHeader read_header(const File& file, const std::filesystem::path& path) {
  RingHeader header;
  const bool intact =
      file.read(0, {reinterpret_cast<uint8_t*>(&header), sizeof header}) == sizeof header &&
      header.marker == ring_marker && header.hash == hash_ring_header(header);
  if (intact && header.major > format_major) refuse_newer_version(path, header.major);
  if (intact && header.capacity > max_ring_bytes) {
    throw std::runtime_error(path.string() + ": the ring claims " +
                             std::to_string(header.capacity) + " bytes, and the limit is 1 GiB");
  }
  if (!intact || header.capacity == 0 || header.capacity % commit_bytes != 0 ||
      header.stream == own_stream) {
    throw std::runtime_error(path.string() +
                             ": the ring's header is damaged, so its records are lost");
  }
  return header;
}

// What a truncated file lacks is left as zeros, which no frame passes for.
Bytes copy_range(const File& file, const RingHeader& header, uint64_t begin, uint64_t size) {
  const uint64_t offset = begin % header.capacity;
  const uint64_t before_wrap = std::min(size, header.capacity - offset);
  // A header must not make the reader allocate far more than the file holds.
  const bool wraps = size > before_wrap;
  const uint64_t file_bytes = file.size();
  if (file_bytes < header.capacity / 2) size = wraps ? 0 : std::min(size, file_bytes);
  Bytes bytes(size);
  const std::span<uint8_t> target(bytes);
  const size_t split = std::min(size, before_wrap);
  static_cast<void>(file.read(header.data_offset + offset, target.first(split)));
  static_cast<void>(file.read(header.data_offset, target.subspan(split)));
  return bytes;
}

}  // namespace

std::optional<RingSnapshot> snapshot_ring(const std::filesystem::path& path) {
  const File file = File::open(path);
  if (file.size() == 0) return std::nullopt;
  RingSnapshot ring{.path = path};
  const auto value = [&](uint64_t word) {
    const auto result = unguard(word);
    ring.has_damaged_word |= !result;
    return result;
  };

  RingHeader header;
  std::optional<uint64_t> tail;
  // A read may catch a running process in the middle of a store, and a second one will not.
  for (int attempt = 0; attempt == 0 || (attempt < 3 && ring.has_damaged_word); ++attempt) {
    header = read_header(file, path);
    ring.has_damaged_word = false;
    ring.head = value(header.head);
    tail = value(header.tail);
    ring.heartbeat_unix_ns = value(header.heartbeat_unix_us).value_or(0) * 1000;
    ring.own_position = value(header.own_position).value_or(0);
    ring.thread_rings = std::min<uint64_t>(value(header.thread_rings).value_or(0), process_stream);
    ring.lost.clear();
    for (uint32_t cause = 0; cause < loss_cause_slots; ++cause) {
      const uint64_t count = value(header.lost[cause]).value_or(0);
      if (count != 0) ring.lost.emplace_back(cause, count);
    }
  }
  ring.process_id = header.process_id;
  ring.rank = header.rank;
  ring.stream = header.stream;

  const uint64_t end = ring.head.value_or(tail.value_or(0) + header.capacity);
  const uint64_t oldest = end - std::min(end, header.capacity);
  ring.begin = std::clamp(tail.value_or(0), oldest, end);
  ring.bytes = copy_range(file, header, ring.begin, end - ring.begin);
  return ring;
}

std::vector<RecoveredRun> RingSnapshot::recover(uint64_t from) const {
  std::vector<RecoveredRun> runs;
  uint64_t effort = 0;
  uint64_t position = std::max(from, begin);
  while (position - begin < bytes.size() && effort <= search_effort * bytes.size()) {
    const ByteSpan rest = ByteSpan(bytes).subspan(position - begin);
    const ByteSpan record = committed_record(rest, position);
    if (record.empty()) {
      effort += claimed_record(rest).size();
      position += commit_bytes;
      continue;
    }
    if (runs.empty() || runs.back().end != position || !runs.back().chunk.try_add(record)) {
      runs.push_back({.begin = position});
      runs.back().chunk.add(record);
    }
    position += frame_bytes(record.size());
    runs.back().end = position;
  }
  return runs;
}

}  // namespace rankscope::trace
