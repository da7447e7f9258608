// Failures that the recorded program noticed itself: checks, launches and choices of back end.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

std::vector<Clue> find_failed_checks(const StepView& view);
std::vector<Clue> find_illegal_launches(const StepView& view);
std::vector<Clue> find_backend_problems(const StepView& view);

// With the choice left open, the first candidate is the preferred one.
bool fell_back(const trace::Decision& decision);

}  // namespace rankscope::analysis
