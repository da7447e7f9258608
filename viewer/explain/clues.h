// Makes and amends the clues that detectors return.
#pragma once

#include <vector>

#include "viewer/model/events.h"

namespace rankscope::analysis {

// An error at the place and time of the first event, with the ranks of all of them at fault.
Clue clue_at(const StepView& view, const std::vector<Event>& events, Kind kind);

std::optional<Value> find_fact(const Finding& finding, std::string_view key);

// For ranks that disagree where nothing shows which is right: blames none, and lists them.
void leave_open(Finding& finding, const Ranks& candidates);

}  // namespace rankscope::analysis
