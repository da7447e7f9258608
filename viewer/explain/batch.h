// Contracts on the batch: masks, sequence boundaries, positions, and who reads which samples.
#pragma once

#include <optional>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// Every finite element is 0 or 1.
bool is_binary(const trace::Fingerprint& print);

// A loss mask holds only 0 and 1, and a token's loss is not negative. A shard without a counted
// token is a note.
std::vector<Clue> find_bad_masks(const StepView& view);

// `cu_seqlens` is well formed, agrees with the positions of the unsplit batch, and reaches the
// kernels unchanged.
std::vector<Clue> find_bad_boundaries(const StepView& view);

// Data-parallel ranks must not read the same samples.
class RepeatedData {
 public:
  std::vector<Clue> examine(const StepView& view);

 private:
  // A dataset of one repeated sample makes all ranks read the same, rightly.
  std::optional<std::vector<int64_t>> first_tokens_;
  bool varies_ = false;
  bool ranks_differ_ = false;
};

}  // namespace rankscope::analysis
