#include "formats/trace/segment_scanner.h"

#include <algorithm>
#include <string>
#include <utility>

#include "formats/base/input_error.h"

namespace rankscope::trace {
namespace {

constexpr size_t window_bytes = size_t{256} << 10;

uint64_t payload_offset(uint64_t offset, const ChunkFrame& frame) {
  return offset + sizeof frame + frame.summary_bytes;
}

}  // namespace

SegmentScanner::SegmentScanner(std::filesystem::path path)
    : path_(std::move(path)), file_(File::open(path_)), size_(file_.size()) {}

std::optional<FoundChunk> SegmentScanner::next() {
  const uint64_t start = offset_;
  std::optional<Verdict> first_verdict;
  for (; offset_ < size_; offset_ = find_marker(offset_ + 1)) {
    FoundChunk chunk{.offset = offset_};
    const Verdict verdict = examine(chunk);
    if (verdict == Verdict::intact) {
      if (offset_ > start)
        unreadable_.push_back({start, offset_ - start, false, first_verdict == Verdict::oversized});
      offset_ = payload_offset(offset_, chunk.frame) + chunk.frame.stored_bytes;
      return chunk;
    }
    if (!first_verdict) first_verdict = verdict;
  }
  if (first_verdict) {
    unreadable_.push_back({start, size_ - start, first_verdict == Verdict::torn,
                           first_verdict == Verdict::oversized});
  }
  return std::nullopt;
}

SegmentScanner::Verdict SegmentScanner::examine(FoundChunk& chunk) const {
  // The file may have grown since it was opened. What came later is left for the next reader.
  const uint64_t left = size_ - chunk.offset;
  ChunkFrame& frame = chunk.frame;
  // One read mostly brings the summary too, and opening a trace is little else than these reads.
  std::array<uint8_t, sizeof frame + 88> start{};
  const size_t got =
      file_.read(chunk.offset, {start.data(), std::min<uint64_t>(start.size(), left)});
  std::memcpy(static_cast<void*>(&frame), start.data(), std::min(got, sizeof frame));
  // Bytes that were not read keep their defaults, so the start of a marker counts as torn.
  if (frame.marker != chunk_marker) return Verdict::damaged;
  if (got < sizeof frame) return Verdict::torn;
  if (frame.summary_bytes > max_summary_bytes) return Verdict::damaged;
  if (sizeof frame + frame.summary_bytes > left) return Verdict::torn;

  chunk.summary.resize(frame.summary_bytes);
  if (sizeof frame + frame.summary_bytes <= got) {
    std::copy_n(start.begin() + sizeof frame, frame.summary_bytes, chunk.summary.begin());
  } else if (file_.read(chunk.offset + sizeof frame, chunk.summary) < frame.summary_bytes) {
    return Verdict::torn;
  }
  if (hash_frame(frame, chunk.summary) != frame.frame_hash) return Verdict::damaged;
  if (frame.major > format_major) refuse_newer_version(path_, frame.major);
  if (frame.major == 0) return Verdict::damaged;
  if (std::max(frame.stored_bytes, frame.payload_bytes) > max_payload_bytes)
    return Verdict::oversized;
  return payload_offset(0, frame) + frame.stored_bytes > left ? Verdict::torn : Verdict::intact;
}

// Returns the file's size if there is none.
uint64_t SegmentScanner::find_marker(uint64_t from) {
  while (from + chunk_marker.size() <= size_) {
    if (from + chunk_marker.size() > window_offset_ + window_.size()) {
      window_offset_ = from;
      window_.resize(std::min<uint64_t>(window_bytes, size_ - from));
      window_.resize(file_.read(from, window_));
      if (window_.size() < chunk_marker.size()) break;
    }
    const ByteSpan rest = ByteSpan(window_).subspan(from - window_offset_);
    const auto found = std::ranges::search(rest, chunk_marker);
    if (!found.empty()) return from + static_cast<uint64_t>(found.begin() - rest.begin());
    from += rest.size() - (chunk_marker.size() - 1);
  }
  return size_;
}

std::optional<Bytes> read_stored(const File& file, uint64_t offset, const ChunkFrame& frame) {
  Bytes stored(frame.stored_bytes);
  if (file.read(payload_offset(offset, frame), stored) < stored.size() ||
      hash_bytes(stored) != frame.payload_hash) {
    return std::nullopt;
  }
  return stored;
}

void refuse_newer_version(const std::filesystem::path& file, uint16_t major) {
  throw InputError(file.string() + " has trace format version " + std::to_string(major) +
                   ", and this Rankscope reads up to version " + std::to_string(format_major) +
                   ": use a newer Rankscope");
}

}  // namespace rankscope::trace
