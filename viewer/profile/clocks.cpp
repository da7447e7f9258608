#include "viewer/profile/clocks.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <queue>

namespace rankscope::profile {
namespace {

using namespace analysis;

constexpr double unbounded = std::numeric_limits<double>::infinity();

// What is known about how far one clock is ahead of another.
struct Link {
  double lowest = -unbounded;
  double highest = unbounded;
  std::vector<double> end_gaps;

  [[nodiscard]] double doubt() const { return std::abs(highest - lowest); }

  // Members leave a collective at nearly the same moment, however late one of them came. The middle
  // of the bounds would instead put half of a straggler's delay into its clock.
  double estimate(bool same_host) {
    if (same_host && lowest <= 0 && 0 <= highest) return 0;
    if (end_gaps.empty() || lowest > highest) {
      if (std::isinf(lowest)) return highest;
      return std::isinf(highest) ? lowest : (lowest + highest) / 2;
    }
    const auto middle = end_gaps.begin() + std::ssize(end_gaps) / 2;
    std::ranges::nth_element(end_gaps, middle);
    return std::clamp(*middle, lowest, highest);
  }
};

// By the indices of two timelines, the lower first.
using Links = std::map<std::pair<size_t, size_t>, Link>;

void add_evidence(const Step& step, const Event& first, const Event& second, Links& links) {
  if (first.timeline == second.timeline ||
      first.timeline->outcome_of(*first.record) != trace::OUTCOME_DONE ||
      second.timeline->outcome_of(*second.record) != trace::OUTCOME_DONE) {
    return;
  }
  const bool first_waits = depends_on(first, second);
  const bool second_waits = depends_on(second, first);
  if (!first_waits && !second_waits) return;
  const uint64_t first_end = first.timeline->end_of(*first.record)->time_ns();
  const uint64_t second_end = second.timeline->end_of(*second.record)->time_ns();
  Link& link = links[{step.index_of(*first.timeline), step.index_of(*second.timeline)}];
  if (first_waits)
    link.lowest = std::max(link.lowest, nanoseconds_between(first_end, second.record->time_ns()));
  if (second_waits)
    link.highest = std::min(link.highest, nanoseconds_between(first.record->time_ns(), second_end));
  if (first_waits && second_waits)
    link.end_gaps.push_back(nanoseconds_between(first_end, second_end));
}

}  // namespace

bool depends_on(const Event& call, const Event& other) {
  const trace::Collective& collective = call.record->collective();
  switch (collective.kind()) {
    case trace::COLLECTIVE_KIND_BARRIER:
    case trace::COLLECTIVE_KIND_RECEIVE:
      return true;
    case trace::COLLECTIVE_KIND_ALL_REDUCE:
    case trace::COLLECTIVE_KIND_ALL_GATHER:
    case trace::COLLECTIVE_KIND_REDUCE_SCATTER:
    case trace::COLLECTIVE_KIND_ALL_TO_ALL:
      // A library may skip a member that has nothing for this one.
      return collective.send_count() + collective.receive_count() > 0 &&
             std::ranges::count(collective.receive_splits(), uint64_t{0}) == 0;
    case trace::COLLECTIVE_KIND_BROADCAST:
    case trace::COLLECTIVE_KIND_SCATTER:
      return other.rank() == collective.peer();
    case trace::COLLECTIVE_KIND_REDUCE:
    case trace::COLLECTIVE_KIND_GATHER:
      return call.rank() == collective.peer();
    default:
      return false;
  }
}

std::vector<double> clock_offsets(const Step& step, const Causality& causality) {
  Links links;
  for (const Exchange& exchange : causality.exchanges()) {
    for (const Event& call : exchange.calls)
      add_evidence(step, exchange.calls.front(), call, links);
  }
  std::vector<std::vector<size_t>> neighbours(step.timelines.size());
  for (const auto& [pair, link] : links) {
    neighbours[pair.first].push_back(pair.second);
    neighbours[pair.second].push_back(pair.first);
  }

  // Prim's algorithm, so that each clock is reached over the tightest links.
  std::vector<double> offsets(step.timelines.size());
  std::vector<bool> known(offsets.size());
  using Edge = std::tuple<double, size_t, size_t>;  // doubt, from, to
  std::priority_queue<Edge, std::vector<Edge>, std::greater<>> edges;
  for (size_t root = 0; root < offsets.size(); ++root) {
    for (edges.emplace(0, root, root); !edges.empty();) {
      const auto [doubt, from, to] = edges.top();
      edges.pop();
      if (known[to]) continue;
      known[to] = true;
      if (from != to) {
        const bool same_host =
            step.timelines[from].header().host() == step.timelines[to].header().host();
        const double ahead = links.at(std::minmax(from, to)).estimate(same_host);
        offsets[to] = offsets[from] + (from < to ? ahead : -ahead);
      }
      for (const size_t next : neighbours[to])
        edges.emplace(links.at(std::minmax(to, next)).doubt(), to, next);
    }
  }
  return offsets;
}

}  // namespace rankscope::profile
