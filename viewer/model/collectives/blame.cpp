#include "viewer/model/collectives/blame.h"

#include <fmt/format.h>

#include "viewer/findings/phrases.h"

namespace rankscope::analysis {

Ranks outvoted_ranks(const std::vector<Ranks>& sides) {
  Ranks all;
  for (const Ranks& side : sides) add_ranks(all, side);
  for (const Ranks& side : sides) {
    if (2 * side.size() > all.size()) return without(all, side);
  }
  return {};
}

void WaitGraph::add_wait(int64_t rank, const Ranks& absent, std::string call) {
  add_rank(waiting_, rank);
  add_ranks(awaited_, absent);
  const auto [listed, added] = listed_.try_emplace(rank);
  if (added || (listed->second.second.empty() && !absent.empty()))
    listed->second = {std::move(call), absent};
}

WaitGraph::Sinks WaitGraph::sinks_among(const Ranks& absent) const {
  Sinks sinks;
  for (const int64_t rank : without(absent, waiting_))
    (has_rank(possibly_waiting_, rank) ? sinks.possible : sinks.certain).push_back(rank);
  return sinks;
}

std::vector<WaitGraph::Line> WaitGraph::describe() const {
  std::map<std::pair<std::string, Ranks>, Ranks> waiters;
  for (const auto& [rank, wait] : listed_) waiters[wait].push_back(rank);
  std::vector<Line> lines;
  for (const auto& [wait, ranks] : waiters) {
    const auto& [call, absent] = wait;
    const std::string whom = absent.empty() ? "" : " for " + name_ranks(absent);
    lines.push_back({absent, fmt::format("Waiting{}: {}, in {}.", whom, name_ranks(ranks), call)});
  }
  return lines;
}

}  // namespace rankscope::analysis
