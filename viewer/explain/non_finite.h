// Follows NaN and Inf back to the operation that made them from finite inputs.
#pragma once

#include "viewer/explain/trends.h"

namespace rankscope::analysis {

// `trends` holds the steps before this one. `finite` says that its tensors are known to be.
std::vector<Clue> find_non_finite(const StepView& view, const Trends& trends, bool finite);

}  // namespace rankscope::analysis
