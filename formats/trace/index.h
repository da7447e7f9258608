// Where each chunk of a trace lies. Built by scanning, for the reader.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "formats/trace/chunk.h"
#include "formats/trace/file.h"
#include "formats/trace/reader.h"

namespace rankscope::trace {

// A long run has one for every step, so it holds only what reading needs of the chunk's frame.
struct ChunkSource {
  // In the file; for a chunk that came from a ring, in Index::recovered.
  uint64_t offset = 0;
  uint64_t payload_hash = 0;
  uint32_t file = 0;  // in Index::files
  uint32_t summary_bytes = 0;
  uint32_t stored_bytes = 0;
  uint32_t payload_bytes = 0;
  Codec codec = Codec::zstd;
  bool recovered = false;

  static ChunkSource of(uint64_t at, const ChunkFrame& frame) {
    return {at,
            frame.payload_hash,
            0,
            frame.summary_bytes,
            frame.stored_bytes,
            frame.payload_bytes,
            frame.codec};
  }
  [[nodiscard]] ChunkFrame frame() const {
    return {.codec = codec,
            .summary_bytes = summary_bytes,
            .stored_bytes = stored_bytes,
            .payload_bytes = payload_bytes,
            .payload_hash = payload_hash};
  }
};

struct Index {
  std::vector<std::filesystem::path> files;
  std::vector<Process> processes;
  // sources[p][c] belongs to processes[p].chunks[c].
  std::vector<std::vector<ChunkSource>> sources;
  std::vector<Bytes> recovered;  // payloads
  std::vector<Damage> damage;
  uint64_t bytes_on_disk = 0;
};

// Throws InputError as Reader's constructor does.
Index build_index(const std::filesystem::path& folder);

// Reads chunks, keeping the last file open. Each call returns the damage that it met, if any.
class ChunkLoader {
 public:
  explicit ChunkLoader(const Index& index) : index_(&index) {}

  std::optional<Damage> visit(const ChunkSummary& summary, const ChunkSource& source,
                              const RecordVisitor& visitor);
  std::optional<Damage> visit_encoded(const ChunkSummary& summary, const ChunkSource& source,
                                      const EncodedVisitor& visitor);
  std::optional<Damage> verify(const ChunkSummary& summary, const ChunkSource& source);

 private:
  std::optional<Bytes> load_stored(const ChunkSource& source);
  [[nodiscard]] Damage describe(const ChunkSummary& summary, const ChunkSource& source) const;

  const Index* index_;
  std::optional<File> file_;
  size_t file_number_ = 0;
};

}  // namespace rankscope::trace
