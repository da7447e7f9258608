// Compares a step's updates as operations, and says which of their inputs differs.
#pragma once

#include "viewer/diff/optimizer/update_pairs.h"

namespace rankscope::analysis {

// A tensor of b that went wrong by itself.
struct WrongTensor {
  Clue clue;
  const WholeTensor* tensor = nullptr;
};

// What an optimizer's operation made: a weight after its update, or the update itself.
bool is_result_of_update(const WholeTensor& tensor);

// Returns the step's findings in order: the optimizer's, and those of `wrong` that they do not
// explain. `skipped` says that a loss scaler left out the update in either run.
std::vector<Clue> charge_optimizer(const StepPair& pair, const Overrides& overrides, Judge& judge,
                                   const Judgements& judgements, bool skipped,
                                   std::vector<WrongTensor> wrong);

}  // namespace rankscope::analysis
