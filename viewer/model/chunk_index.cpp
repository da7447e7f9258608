#include "viewer/model/chunk_index.h"

#include <algorithm>
#include <bit>

#include "formats/trace/chunk.h"

namespace rankscope::analysis {

ChunkIndex::ChunkIndex(const trace::Process& process)
    : spans_(2 * std::bit_ceil(process.chunks.size())) {
  const size_t leaves = spans_.size() / 2;
  for (size_t i = 0; i < process.chunks.size(); ++i) {
    const trace::ChunkSummary& chunk = process.chunks[i];
    if (chunk.stream() != trace::own_stream && chunk.last_step() >= 0)
      spans_[leaves + i] = {chunk.first_step(), chunk.last_step()};
  }
  for (size_t node = leaves; node-- > 1;) {
    spans_[node] = {std::min(spans_[2 * node].first, spans_[2 * node + 1].first),
                    std::max(spans_[2 * node].last, spans_[2 * node + 1].last)};
  }
}

std::vector<size_t> ChunkIndex::holding(int64_t step) const {
  std::vector<size_t> chunks;
  collect(1, step, chunks);
  return chunks;
}

void ChunkIndex::collect(size_t node, int64_t step, std::vector<size_t>& chunks) const {
  if (step < spans_[node].first || step > spans_[node].last) return;
  const size_t leaves = spans_.size() / 2;
  if (node >= leaves) return chunks.push_back(node - leaves);
  collect(2 * node, step, chunks);
  collect(2 * node + 1, step, chunks);
}

}  // namespace rankscope::analysis
