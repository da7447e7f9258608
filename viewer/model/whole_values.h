// Puts a tensor's captured values together from its shards, partial sums and replicas.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "viewer/model/assembly.h"

namespace rankscope::analysis {

// A tensor as the matrix that its fingerprint sees, divided by its `scale`.
struct WholeValues {
  // Why there are no values, as a clause: "its values were not captured". Empty if there are some.
  std::string problem;
  // The row axes and then the column axes. Tokens make one axis, whatever their order in memory.
  std::vector<uint64_t> shape;
  // The key of each row: a token's if `tokens`, and otherwise its number. Ascending, but for
  // `piece_values`.
  std::vector<int64_t> rows;
  bool tokens = false;
  size_t columns = 0;
  // Row-major. A missing element is 0.
  std::vector<double> values;
  // Set where no piece holds an element, or a term of its sum is absent. Empty if none is missing.
  // A token that no recorded piece names has no row at all.
  std::vector<bool> missing;
  // Some replicas differ in their bits, so the values depend on which were taken.
  bool replicas_differ = false;

  [[nodiscard]] size_t missing_count() const;
};

struct ValueOptions {
  // Each takes 12 bytes.
  uint64_t most_elements = uint64_t{1} << 28;
  // Of a shard's replicas this rank's is taken, and otherwise one of the majority.
  std::optional<int64_t> preferred_rank;
};

// The whole tensor, without padding. One whose placement is unknown can be had only if it has a
// single piece.
WholeValues whole_values(const WholeTensor& tensor, const ValueOptions& options = {});

// The sum of distinct placed pieces, in the rows that any of them holds.
WholeValues sum_of_pieces(std::span<const Event> pieces, const ValueOptions& options = {});

// One piece in its own order, with its padding, whose rows have the key -1. `shape` is the local
// one. Without a placement, the last axis gives the columns.
WholeValues piece_values(const Event& piece, const ValueOptions& options = {});

// The copy of a shard that `whole_values` takes.
Event chosen_copy(const Shard& shard, std::optional<int64_t> preferred_rank);

}  // namespace rankscope::analysis
