// Kernels that a device reported as failed, long after their launch had returned.
#pragma once

#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

std::vector<Clue> find_failed_kernels(const StepView& view);

}  // namespace rankscope::analysis
