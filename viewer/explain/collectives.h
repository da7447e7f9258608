// Members of a group that do not make the same call.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// Only the first mismatch: after it, every later call of the group is paired wrongly.
std::vector<Clue> find_collective_mismatches(const StepView& view);

}  // namespace rankscope::analysis
