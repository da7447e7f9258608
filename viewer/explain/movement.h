// Finds an all-gather or all-to-all that every rank left out, which no mismatch of calls can show.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// An operation cannot compute a token's row from an input that lacks the token.
std::vector<Clue> find_missing_movement(const StepView& view);

}  // namespace rankscope::analysis
