#include "viewer/explain/clues.h"

#include <algorithm>

namespace rankscope::analysis {

Clue clue_at(const StepView& view, const std::vector<Event>& events, Kind kind) {
  return {{.kind = kind, .ranks = ranks_of(events), .place = origin_of(events.front())},
          view.causality.time_of(events.front())};
}

std::optional<Value> find_fact(const Finding& finding, std::string_view key) {
  const auto entry = std::ranges::find(finding.evidence, key, &Evidence::value_type::first);
  return entry == finding.evidence.end() ? std::nullopt : std::optional(entry->second);
}

void leave_open(Finding& finding, const Ranks& candidates) {
  finding.ranks.clear();
  std::erase_if(finding.evidence, [](const auto& fact) { return fact.first == "candidate_ranks"; });
  finding.evidence.emplace_back("candidate_ranks", candidates);
}

}  // namespace rankscope::analysis
