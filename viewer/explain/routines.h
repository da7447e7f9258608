// Finds the rank that is out of step within one operation, where calls have no site or recorded
// input to tell them apart, by the routine that the operation follows elsewhere.
#pragma once

#include <optional>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// Only for the first exchange that is provably paired wrongly, or can never be completed.
std::optional<Clue> find_broken_routine(const StepView& view);

}  // namespace rankscope::analysis
