// Checks a run's arithmetic against itself, which linear sketches make possible.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// A reduction's result must be the sum of what went in.
class Reductions {
 public:
  // One member's part in a reduction.
  struct Member {
    Event call;
    const Record* input = nullptr;
    const Record* output = nullptr;
  };

  // `repeats` says that the view has kept its pattern since the last call.
  std::vector<Clue> examine(const StepView& view, bool repeats);

 private:
  std::vector<std::vector<Member>> members_;  // by exchange
};

// A partial sum must be reduced before use.
std::vector<Clue> find_unreduced_sums(const StepView& view);

// The gradient norm must be that of all the gradients.
std::vector<Clue> find_wrong_gradient_norm(const StepView& view);

}  // namespace rankscope::analysis
