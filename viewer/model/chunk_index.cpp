#include "viewer/model/chunk_index.h"

#include <algorithm>
#include <bit>

#include "formats/trace/chunk.h"

namespace rankscope::analysis {
namespace {

constexpr size_t chunks_in_block = 16;

bool has_steps(const trace::ChunkSummary& chunk) {
  return chunk.stream() != trace::own_stream && chunk.last_step() >= 0;
}

}  // namespace

ChunkIndex::ChunkIndex(const trace::Process& process)
    : chunks_(process.chunks), spans_(2 * std::bit_ceil(chunks_.size() / chunks_in_block + 1)) {
  const size_t leaves = spans_.size() / 2;
  for (size_t i = 0; i < chunks_.size(); ++i) {
    if (has_steps(chunks_[i]))
      spans_[leaves + i / chunks_in_block].add({chunks_[i].first_step(), chunks_[i].last_step()});
  }
  for (size_t node = leaves; node-- > 1;) {
    spans_[node].add(spans_[2 * node]);
    spans_[node].add(spans_[2 * node + 1]);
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
  if (node < leaves) {
    collect(2 * node, step, chunks);
    collect(2 * node + 1, step, chunks);
    return;
  }
  const size_t first = (node - leaves) * chunks_in_block;
  for (size_t i = first; i < std::min(first + chunks_in_block, chunks_.size()); ++i) {
    if (has_steps(chunks_[i]) && chunks_[i].first_step() <= step && step <= chunks_[i].last_step())
      chunks.push_back(i);
  }
}

}  // namespace rankscope::analysis
