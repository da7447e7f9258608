// Finds the chunks of a step without looking at all the others, of which a long run has very many.
#pragma once

#include <vector>

#include "formats/trace/reader.h"

namespace rankscope::analysis {

class ChunkIndex {
 public:
  explicit ChunkIndex(const trace::Process& process);

  // Ascending indices into the process's chunks, without the recorder's own.
  [[nodiscard]] std::vector<size_t> holding(int64_t step) const;

 private:
  struct Span {
    int64_t first = INT64_MAX;
    int64_t last = INT64_MIN;
  };

  void collect(size_t node, int64_t step, std::vector<size_t>& chunks) const;

  // A binary tree from index 1, whose second half are the chunks. A node spans both its children.
  std::vector<Span> spans_;
};

}  // namespace rankscope::analysis
