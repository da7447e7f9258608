#pragma once

#include "viewer/check/job.h"

namespace rankscope::check {

// Flags that the framework refuses together, and flags that are probably misspelt.
void check_combinations(const PlannedJob& job, Findings& findings);

}  // namespace rankscope::check
