// Compares the tensors of two runs, one step after another.
#pragma once

#include <optional>
#include <set>

#include "viewer/analysis/diff/judge.h"
#include "viewer/analysis/diff/overrides.h"
#include "viewer/analysis/diff/routing.h"

namespace rankscope::analysis {

struct StepResult {
  // Tensors that went wrong by themselves, and not through an input that had; in execution order.
  std::vector<Clue> divergences;
  int64_t compared = 0;
  // One run has them and the other does not, or not all of their pieces.
  std::vector<Place> unmatched;
  int64_t flipped_tokens = 0;
  // By its end, drift kept tensors from being judged.
  bool parted = false;
  StepAgreement agreement;
  std::vector<TensorAgreement> tensors;
};

class StepDiff {
 public:
  StepDiff(bool same_layout, const Overrides& overrides)
      : same_layout_(same_layout), overrides_(overrides) {}

  // `noise` is the same step of a rerun of a with nudged inputs, or null. With `whole`, neither
  // trace has gaps.
  StepResult compare_step(const StepView& a, const StepView& b, const StepView* noise,
                          const Circumstances& circumstances, bool whole);

 private:
  bool same_layout_;
  const Overrides& overrides_;
  Judge judge_;
};

}  // namespace rankscope::analysis
