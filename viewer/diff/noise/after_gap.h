// Judges the first step after those that a size limit deleted.
#pragma once

#include "viewer/diff/step_diff.h"

namespace rankscope::analysis {

// For runs that had to be identical, and are not once the deleted steps are over.
Clue difference_after_gap(Clue first, int64_t step);

// Nothing says how far healthy runs drift over deleted steps, so the step after them proves no bug.
// It passes only if the runs are still close, and no operation adds much to the distance.
void judge_after_gap(StepResult& result, int64_t step);

}  // namespace rankscope::analysis
