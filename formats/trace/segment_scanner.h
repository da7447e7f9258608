// Finds the chunks of a segment, and carries on after damage.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "formats/trace/chunk.h"
#include "formats/trace/file.h"

namespace rankscope::trace {

// A chunk whose frame and summary are intact. Its payload has not been checked.
struct FoundChunk {
  uint64_t offset = 0;
  ChunkFrame frame;
  Bytes summary;
};

struct UnreadableBytes {
  uint64_t offset = 0;
  uint64_t size = 0;
  // The file ends inside a chunk, as when its writer is killed or still at work.
  bool torn = false;
  // They start with a sound frame that claims a payload beyond the limit.
  bool oversized = false;
};

// Reads only frames and summaries. Failures to read throw std::system_error.
class SegmentScanner {
 public:
  explicit SegmentScanner(std::filesystem::path path);

  // Empty at the end of the file. Throws InputError at a chunk of a newer major version.
  std::optional<FoundChunk> next();

  [[nodiscard]] const File& file() const { return file_; }
  // What `next` has stepped over so far.
  [[nodiscard]] const std::vector<UnreadableBytes>& unreadable() const { return unreadable_; }

 private:
  enum class Verdict { intact, torn, oversized, damaged };

  Verdict examine(FoundChunk& chunk) const;
  uint64_t find_marker(uint64_t from);

  std::filesystem::path path_;
  File file_;
  uint64_t size_;
  uint64_t offset_ = 0;
  std::vector<UnreadableBytes> unreadable_;
  Bytes window_;
  uint64_t window_offset_ = 0;
};

// The stored payload of the chunk at `offset`. Empty if it is cut short or fails its checksum.
std::optional<Bytes> read_stored(const File& file, uint64_t offset, const ChunkFrame& frame);

[[noreturn]] void refuse_newer_version(const std::filesystem::path& file, uint16_t major);

}  // namespace rankscope::trace
