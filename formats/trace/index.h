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

struct ChunkSource {
  size_t file = 0;  // in Index::files
  uint64_t offset = 0;
  ChunkFrame frame;
  // The payload of a chunk that came from a ring. Empty for one in a segment.
  Bytes recovered;
};

struct Index {
  std::vector<std::filesystem::path> files;
  std::vector<Process> processes;
  // sources[p][c] belongs to processes[p].chunks[c].
  std::vector<std::vector<ChunkSource>> sources;
  std::vector<Damage> damage;
  uint64_t bytes_on_disk = 0;
};

// Throws InputError as Reader's constructor does.
Index build_index(const std::filesystem::path& folder);

// Reads chunks, keeping the last file open. Each call returns the damage that it met, if any.
class ChunkLoader {
 public:
  explicit ChunkLoader(const std::vector<std::filesystem::path>& files) : files_(&files) {}

  std::optional<Damage> visit(const ChunkSummary& summary, const ChunkSource& source,
                              const RecordVisitor& visitor);
  std::optional<Damage> visit_encoded(const ChunkSummary& summary, const ChunkSource& source,
                                      const EncodedVisitor& visitor);
  std::optional<Damage> verify(const ChunkSummary& summary, const ChunkSource& source);

 private:
  std::optional<Bytes> load_stored(const ChunkSource& source);
  [[nodiscard]] Damage describe(const ChunkSummary& summary, const ChunkSource& source) const;

  const std::vector<std::filesystem::path>* files_;
  std::optional<File> file_;
  size_t file_number_ = 0;
};

}  // namespace rankscope::trace
