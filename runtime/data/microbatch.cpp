#include "runtime/data/microbatch.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <string>

#include "formats/base/input_error.h"

namespace rankscope::runtime {
namespace {

// Rows [first, first + length) of a padded sequence. The first `real` of them hold tokens.
struct Chunk {
  size_t sequence = 0;
  int64_t first = 0;
  int64_t length = 0;
  int64_t real = 0;
};

std::vector<Chunk> chunks_of(const Microbatch& batch, int cp, int cp_rank) {
  const dataset::CpSplit split{cp};
  std::vector<Chunk> chunks;
  for (size_t i = 0; i < batch.documents.size(); ++i) {
    const int64_t length =
        (batch.cu_seqlens_padded[i + 1] - batch.cu_seqlens_padded[i]) / split.chunks();
    for (int64_t chunk = 0; chunk < split.chunks(); ++chunk) {
      if (split.rank_of(chunk) != cp_rank) continue;
      const int64_t real =
          std::clamp<int64_t>(batch.documents[i].length - chunk * length, 0, length);
      chunks.push_back({i, chunk * length, length, real});
    }
  }
  return chunks;
}

void append_keys(std::vector<KeyRange>& keys, int64_t start, int64_t length) {
  if (length <= 0) return;
  if (!keys.empty()) {
    KeyRange& last = keys.back();
    if (start == (last.start == padding_key ? padding_key : last.start + last.length)) {
      last.length += length;
      return;
    }
  }
  keys.push_back({start, length});
}

void add_sequences(Microbatch& batch, const dataset::Pack& pack, int64_t sample,
                   int64_t seq_length) {
  const dataset::CpSplit split{batch.split.cp, batch.split.sp};
  const int64_t least_end = batch.cu_seqlens_padded.back() + split.padded(seq_length);
  int64_t position = 0;
  for (const dataset::DocumentPart& part : pack.parts) {
    const int64_t start = batch.cu_seqlens_padded.back();
    int64_t end = start + split.padded(part.length);
    if (&part == &pack.parts.back()) end = std::max(end, least_end);
    if (end > std::numeric_limits<int32_t>::max()) {
      throw InputError("a padded microbatch has 2^31 tokens or more; lower --micro-batch-size");
    }
    batch.documents.push_back({sample, position, part.length, part.sequence, part.offset});
    batch.cu_seqlens.push_back(batch.cu_seqlens.back() + static_cast<int32_t>(part.length));
    batch.cu_seqlens_padded.push_back(static_cast<int32_t>(end));
    batch.max_seqlen_padded = std::max(batch.max_seqlen_padded, static_cast<int32_t>(end - start));
    position += part.length;
  }
}

}  // namespace

std::vector<int64_t> expand_keys(std::span<const KeyRange> keys) {
  std::vector<int64_t> expanded;
  for (const KeyRange& range : keys) {
    for (int64_t i = 0; i < range.length; ++i) {
      expanded.push_back(range.start == padding_key ? padding_key : range.start + i);
    }
  }
  return expanded;
}

std::vector<KeyRange> Microbatch::keys_of_cp_rank(int cp_rank) const {
  std::vector<KeyRange> ranges;
  for (const Chunk& chunk : chunks_of(*this, split.cp, cp_rank)) {
    const DocumentRow& document = documents[chunk.sequence];
    append_keys(ranges, token_key(document.sample, document.first_position) + chunk.first,
                chunk.real);
    append_keys(ranges, padding_key, chunk.length - chunk.real);
  }
  return ranges;
}

std::vector<int32_t> Microbatch::whole_rows_of_cp_rank(int cp_rank) const {
  std::vector<int32_t> whole_rows;
  whole_rows.reserve(tokens.size());
  for (const Chunk& chunk : chunks_of(*this, split.cp, cp_rank)) {
    for (int64_t i = chunk.first; i < chunk.first + chunk.length; ++i) {
      whole_rows.push_back(cu_seqlens_padded[chunk.sequence] + static_cast<int32_t>(i));
    }
  }
  return whole_rows;
}

DatasetPosition Microbatch::token_origin(int64_t key) const {
  for (const DocumentRow& document : documents) {
    const int64_t within = key - token_key(document.sample, document.first_position);
    if (within >= 0 && within < document.length) {
      return {document.sequence, document.offset + within};
    }
  }
  throw std::out_of_range("the microbatch has no token with key " + std::to_string(key));
}

DatasetPosition Microbatch::label_origin(int64_t key) const {
  const auto [sequence, offset] = token_origin(key);
  return {sequence, offset + 1};
}

Microbatch lay_out(std::span<const dataset::Pack> packs, int64_t first_sample, int64_t seq_length,
                   const TokenSplit& split) {
  Microbatch batch{.cu_seqlens = {0}, .cu_seqlens_padded = {0}, .split = split};
  for (int64_t i = 0; i < std::ssize(packs); ++i) {
    add_sequences(batch, packs[i], first_sample + i, seq_length);
  }
  for (const Chunk& chunk : chunks_of(batch, split.cp, split.cp_rank)) {
    const DocumentRow& document = batch.documents[chunk.sequence];
    const dataset::Pack& pack = packs[document.sample - first_sample];
    for (int64_t i = 0; i < chunk.length; ++i) {
      const int64_t position = document.first_position + chunk.first + i;
      const int64_t label = i < chunk.real ? pack.labels[position] : dataset::ignored_label;
      const bool counted = label != dataset::ignored_label;
      batch.tokens.push_back(i < chunk.real ? pack.tokens[position] : 0);
      batch.labels.push_back(label);
      batch.loss_mask.push_back(counted ? 1 : 0);
      batch.positions.push_back(static_cast<int32_t>(chunk.first + i));
      batch.counted_tokens += counted ? 1 : 0;
    }
  }
  batch.keys = batch.keys_of_cp_rank(split.cp_rank);
  return batch;
}

}  // namespace rankscope::runtime
