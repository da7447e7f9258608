// Lays packs out for one rank: padding, and the zigzag split of context parallelism.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/dataset/packer.h"

namespace rankscope::runtime {

// A token's key is its sample's index in the global batch and its position in that pack.
inline constexpr int key_position_bits = 28;
inline constexpr int64_t padding_key = -1;

constexpr int64_t token_key(int64_t sample, int64_t position) {
  return (sample << key_position_bits) | position;
}
constexpr int64_t sample_of_key(int64_t key) { return key >> key_position_bits; }
constexpr int64_t position_of_key(int64_t key) {
  return key & ((int64_t{1} << key_position_bits) - 1);
}

// `length` rows whose keys count up from `start`, or that are padding if it is padding_key.
struct KeyRange {
  int64_t start = 0;
  int64_t length = 0;
  bool operator==(const KeyRange&) const = default;
};

// One key for each row.
std::vector<int64_t> expand_keys(std::span<const KeyRange> keys);

struct TokenSplit {
  int cp = 1;
  int cp_rank = 0;
  int sp = 1;  // the TP size with sequence parallelism, else 1
};

// A row of the `documents` table; an array of them is an int64 [n, 5] tensor.
struct DocumentRow {
  int64_t sample = 0;
  int64_t first_position = 0;
  int64_t length = 0;
  int64_t sequence = 0;
  int64_t offset = 0;
  bool operator==(const DocumentRow&) const = default;
};
static_assert(sizeof(DocumentRow) == 5 * sizeof(int64_t));

struct DatasetPosition {
  int64_t sequence = 0;
  int64_t offset = 0;
  bool operator==(const DatasetPosition&) const = default;
};

// Each part of a pack is one attention sequence, padded at its end to a multiple of sp (times
// 2 * cp if cp > 1). A pack still shorter than seq_length is filled up within its last sequence.
// So the number of rows varies between microbatches, but it is equal on all CP ranks and a
// multiple of sp.
struct Microbatch {
  // One entry for each local row. Padding has token 0, the ignored label and mask 0.
  std::vector<int64_t> tokens;
  std::vector<int64_t> labels;     // shifted
  std::vector<float> loss_mask;    // 0 where the label is dataset::ignored_label, else 1
  std::vector<int32_t> positions;  // in the sequence; they go on counting through its padding
  std::vector<KeyRange> keys;
  int64_t counted_tokens = 0;  // the sum of loss_mask

  // These describe the whole microbatch, before the CP split.
  std::vector<int32_t> cu_seqlens;
  std::vector<int32_t> cu_seqlens_padded;
  int32_t max_seqlen_padded = 0;       // above every position; may exceed seq_length
  std::vector<DocumentRow> documents;  // one for each sequence
  TokenSplit split;

  [[nodiscard]] int64_t rows() const { return static_cast<int64_t>(tokens.size()); }

  [[nodiscard]] std::vector<KeyRange> keys_of_cp_rank(int cp_rank) const;

  // For each row of a CP rank, its row in the unsplit microbatch.
  [[nodiscard]] std::vector<int32_t> whole_rows_of_cp_rank(int cp_rank) const;

  // Where the dataset holds the input, or the label, of a token of this microbatch on any CP rank.
  // Throws std::out_of_range for any other key.
  [[nodiscard]] DatasetPosition token_origin(int64_t key) const;
  [[nodiscard]] DatasetPosition label_origin(int64_t key) const;
};

// `packs` are samples first_sample, first_sample + 1... of the global batch.
Microbatch lay_out(std::span<const dataset::Pack> packs, int64_t first_sample, int64_t seq_length,
                   const TokenSplit& split);

}  // namespace rankscope::runtime
