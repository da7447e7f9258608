// Compares the tensors of two runs, one step after another.
#pragma once

#include <optional>
#include <set>

#include "viewer/diff/noise/judge.h"
#include "viewer/diff/noise/overrides.h"
#include "viewer/diff/noise/routing.h"

namespace rankscope::analysis {

struct StepResult {
  // Tensors that went wrong by themselves, and not through an input that had; in execution order.
  std::vector<Clue> divergences;
  // The first difference that is too large to call healthy, and too small to prove a bug.
  std::optional<Finding> doubt;
  int64_t compared = 0;
  // One run has them and the other does not, or not all of their pieces.
  std::vector<Place> unmatched;
  // Both runs have them, but not with a placement.
  std::vector<Place> unplaced;
  // Those are only a minority of the activations, and the gradients that they lead to were
  // compared.
  bool bridged = false;
  int64_t flipped_tokens = 0;
  // By its end, drift kept tensors from being judged.
  bool parted = false;
  StepAgreement agreement;
  std::vector<TensorAgreement> tensors;
};

// Both sides of a reduction, a moved copy and a recomputation all add up to the same tensor.
const WholeTensor* counterpart(const Assembly& reference, const TensorKey& key);

class StepDiff {
 public:
  explicit StepDiff(const Overrides& overrides) : overrides_(overrides) {}

  // `noise` is the same step of a rerun of a with nudged inputs, or null. `pairing.whole` says that
  // neither trace has gaps.
  StepResult compare_step(const StepView& a, const StepView& b, const StepView* noise,
                          const Circumstances& circumstances, Pairing pairing);

 private:
  const Overrides& overrides_;
  Judge judge_;
};

}  // namespace rankscope::analysis
