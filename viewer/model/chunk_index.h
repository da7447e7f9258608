// Finds the chunks of a step without looking at all the others, of which a long run has very many.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "formats/trace/reader.h"

namespace rankscope::analysis {

class ChunkIndex {
 public:
  // The process must outlive this.
  explicit ChunkIndex(const trace::Process& process);

  // Ascending indices into the process's chunks, without the recorder's own.
  [[nodiscard]] std::vector<size_t> holding(int64_t step) const;

 private:
  struct Span {
    int64_t first = INT64_MAX;
    int64_t last = INT64_MIN;

    void add(Span other) { *this = {std::min(first, other.first), std::max(last, other.last)}; }
  };

  void collect(size_t node, int64_t step, std::vector<size_t>& chunks) const;

  std::span<const trace::ChunkSummary> chunks_;
  // A binary tree from index 1, whose second half are blocks of chunks. A node spans its children.
  std::vector<Span> spans_;
};

}  // namespace rankscope::analysis
