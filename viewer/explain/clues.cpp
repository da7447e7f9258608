#include "viewer/explain/clues.h"

#include <algorithm>

namespace rankscope::analysis {

Clue clue_at(const StepView& view, const std::vector<Event>& events, Kind kind) {
  return {{.kind = kind, .ranks = ranks_of(events), .place = origin_of(events.front())},
          view.causality.time_of(events.front())};
}

std::vector<Event> at_first_site(const StepView& view, std::vector<Event> events) {
  const auto site = [](const Event& event) { return event.record->site(); };
  return group_events(view, std::move(events), site).front();
}

void leave_open(Finding& finding, const Ranks& candidates) {
  std::erase_if(finding.evidence, [](const auto& fact) { return fact.first == "candidate_ranks"; });
  finding.evidence.emplace_back("candidate_ranks", candidates);
  finding.ranks.clear();
}

void leave_open(Clue& clue, const Ranks& candidates) {
  clue.candidates = candidates;
  leave_open(clue.finding, candidates);
}

void add_lines(Finding& finding, std::string key, std::vector<std::string> lines) {
  finding.evidence.emplace_back(std::move(key), lines);
  lines.resize(std::min(lines.size(), most_details));
  finding.details = std::move(lines);
}

Evidence evidence_of(const trace::Collective& call) {
  return {{"group", call.group()}, {"sequence", static_cast<int64_t>(call.sequence())}};
}

Sides largest_first(Sides sides) {
  std::ranges::stable_sort(sides, std::greater(), &std::vector<Event>::size);
  return sides;
}

void blame_outvoted(const Sides& sides, Clue& clue) {
  std::vector<Ranks> ranks;
  Ranks all;
  for (const std::vector<Event>& side : sides) add_ranks(all, ranks.emplace_back(ranks_of(side)));
  clue.finding.ranks = outvoted_ranks(ranks);
  if (clue.finding.ranks.empty()) leave_open(clue, all);
}

}  // namespace rankscope::analysis
