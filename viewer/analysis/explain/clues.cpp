#include "viewer/analysis/explain/clues.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "viewer/analysis/words.h"

namespace rankscope::analysis {

std::vector<Event> find_events(const StepView& view,
                               const std::function<bool(const Record&)>& wanted) {
  std::vector<Event> events;
  for (const Timeline& timeline : view.step.timelines) {
    for (const Record& record : timeline.records()) {
      if (wanted(record)) events.push_back({&timeline, &record});
    }
  }
  return events;
}

std::vector<std::vector<Event>> group_events(const StepView& view, std::vector<Event> events,
                                             const std::function<std::string(const Event&)>& key) {
  std::ranges::stable_sort(events, {},
                           [&](const Event& event) { return view.causality.time_of(event); });
  std::vector<std::vector<Event>> groups;
  std::map<std::string, size_t> known;
  for (const Event& event : events) {
    const auto [entry, added] = known.try_emplace(key(event), groups.size());
    if (added) groups.emplace_back();
    groups[entry->second].push_back(event);
  }
  return groups;
}

Clue clue_at(const StepView& view, const std::vector<Event>& events, Kind kind) {
  return {{.kind = kind, .ranks = ranks_of(events), .place = place_of(*events.front().record)},
          view.causality.time_of(events.front())};
}

std::string who(const StepView& view, const Ranks& ranks) {
  return ranks.size() == 1 ? view.run.describe_rank(ranks.front()) : name_ranks(ranks);
}

std::string dataset_origin(const Event& near, const Token& token) {
  constexpr size_t fields = 5;
  for (const Record& record : near.timeline->records()) {
    if (record.tensor().name() != "documents") continue;
    const auto rows = near.timeline->integers(record).value_or(std::vector<int64_t>());
    for (size_t at = 0; at + fields <= rows.size(); at += fields) {
      const int64_t into = token.position - rows[at + 1];
      if (rows[at] == token.sample && into >= 0 && into < rows[at + 2]) {
        return fmt::format(" (sequence {} of the dataset, offset {})", rows[at + 3],
                           rows[at + 4] + into);
      }
    }
  }
  return {};
}

void leave_open(Finding& finding, const Ranks& candidates) {
  finding.ranks.clear();
  finding.evidence.emplace_back("candidate_ranks", candidates);
}

}  // namespace rankscope::analysis
