// Makes and amends the clues that detectors return.
#pragma once

#include <vector>

#include "viewer/model/collectives/blame.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {

// An error at the place and time of the first event, with the ranks of all of them at fault.
Clue clue_at(const StepView& view, const std::vector<Event>& events, Kind kind);

// The events at the site that comes first in logical time.
std::vector<Event> at_first_site(const StepView& view, std::vector<Event> events);

// All lines go into the evidence under `key`, and the first few into the details.
inline constexpr size_t most_details = 4;
void add_lines(Finding& finding, std::string key, std::vector<std::string> lines);

// The group and the number of a collective.
Evidence evidence_of(const trace::Collective& call);

// One collective's calls, split by what they are. The largest side comes first.
using Sides = std::vector<std::vector<Event>>;
Sides largest_first(Sides sides);
// Blames the outvoted ranks, or leaves all open.
void blame_outvoted(const Sides& sides, Finding& finding);

}  // namespace rankscope::analysis
