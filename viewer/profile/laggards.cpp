#include "viewer/profile/laggards.h"

#include <fmt/format.h>

#include <algorithm>

#include "viewer/findings/phrases.h"
#include "viewer/profile/notes.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

// What a lag must cost. Processes on a CPU also take cores from each other.
constexpr double least_share = 0.05;
constexpr double least_share_on_cpu = 0.25;
constexpr double least_seconds_on_device = 1e-3;
// Of the steps. A loader's workers may all run dry at once, every few steps; and batches of uneven
// length make each rank the last in some.
constexpr double recurring_share = 0.1;
constexpr double steady_share = 0.75;

Finding warning_of(const auto& lags, const Cluster& cluster, std::string cause) {
  Finding finding{.kind = Kind::straggler,
                  .severity = Severity::warning,
                  .confidence = Confidence::likely,
                  .evidence = {{"cause", std::move(cause)},
                               {"lost_seconds", lags.front().lost_seconds},
                               {"long_steps", lags.front().long_steps}}};
  for (const auto& lag : lags) add_rank(finding.ranks, lag.rank->number);
  finding.message =
      "Others wait for " + (lags.size() == 1 ? cluster.at(finding.ranks[0]).name + ", which"
                                             : name_ranks(finding.ranks) + "; the latest");
  return finding;
}

}  // namespace

void Laggards::add(const std::vector<RankTiming>& timings, const Cluster& cluster) {
  Ranks step;
  double seconds = 0;
  for (const RankTiming& timing : timings) {
    const int64_t number = timing.rank_step->rank();
    Rank& sum = ranks_[number];
    sum.number = number;
    sum.stage = cluster.at(number).stage;
    sum.waiting += timing.times.waiting;
    sum.device.add(timing.device);
    for (const Span& span : timing.spans) {
      sum.beside_waiting += span.beside_waiting;
      sum.has_graph = sum.has_graph || span.has_graph;
    }
    step[number] = {.number = number,
                    .stage = sum.stage,
                    .compute = {timing.times.compute},
                    .unused = {timing.times.other - timing.device.recorder},
                    .loading = {timing.loading}};
    seconds += timing.times.total() / static_cast<double>(timings.size());
  }
  ++steps_;
  seconds_ += seconds;
  for (const auto use : {&Rank::compute, &Rank::unused, &Rank::loading}) {
    for (const Peers& peers : peer_groups(step, use)) {
      const double usual = (lower_quartile(peers, use)->*use).seconds;
      for (const Rank* rank : peers) {
        Use& sum = ranks_[rank->number].*use;
        sum.seconds += (rank->*use).seconds;
        if ((rank->*use).seconds > usual + least_share * seconds) ++sum.long_steps;
      }
    }
  }
}

// The stages. In a plain pipeline each has work of its own, but none has a reason to do nothing.
std::vector<Laggards::Peers> Laggards::peer_groups(const Ranks& ranks, Use Rank::* use) {
  std::map<int64_t, Peers> stages;
  for (const auto& [number, rank] : ranks) stages[rank.stage].push_back(&rank);
  const bool as_one = stages.size() == ranks.size() && use != &Rank::compute;
  std::vector<Peers> groups;
  for (const auto& [stage, peers] : stages) {
    if (groups.empty() || !as_one) groups.emplace_back();
    groups.back().insert(groups.back().end(), peers.begin(), peers.end());
  }
  return groups;
}

const Laggards::Rank* Laggards::lower_quartile(Peers peers, Use Rank::* use) {
  const auto quartile = peers.begin() + (std::ssize(peers) - 1) / 4;
  std::ranges::nth_element(peers, quartile, {},
                           [&](const Rank* one) { return (one->*use).seconds; });
  return *quartile;
}

// A rank costs what it spends more than a quick peer, as far as that peer waits longer. A victim
// waits at least as long as the peer, or is itself held up by more than it costs.
std::vector<Laggards::Lag> Laggards::lags(Use Rank::* use, double least_seconds,
                                          double least_share_of_steps) const {
  const auto steps = static_cast<double>(steps_);
  // One long step is a checkpoint or an evaluation.
  const double fewest_steps = std::max(std::min(steps, 2.0), least_share_of_steps * steps);
  std::vector<Lag> lags;
  for (const Peers& peers : peer_groups(ranks_, use)) {
    const Rank& quick = *lower_quartile(peers, use);
    const double least_waiting = std::ranges::min(peers, {}, &Rank::waiting)->waiting;
    for (const Rank* rank : peers) {
      const Use& own = rank->*use;
      double excess = own.seconds - (quick.*use).seconds;
      if (use == &Rank::compute) excess -= rank->beside_waiting * (1 - 1 / hindered_factor);
      if (use == &Rank::loading)
        excess = std::min(excess, rank->unused.seconds - quick.unused.seconds);
      const double lost = std::min(excess, quick.waiting - rank->waiting);
      if (lost > least_seconds * steps && lost > rank->waiting - least_waiting &&
          static_cast<double>(own.long_steps) >= fewest_steps)
        lags.push_back({rank, own.seconds / steps, (quick.*use).seconds / steps, lost / steps,
                        own.long_steps});
    }
  }
  std::ranges::stable_sort(lags, std::greater(), &Lag::lost_seconds);
  return lags;
}

double Laggards::least_lag(Basis basis) const {
  const double step = seconds_ / static_cast<double>(std::max<int64_t>(steps_, 1));
  if (basis == Basis::device) return std::max(least_share * step, least_seconds_on_device);
  return std::max((basis == Basis::all_cpu_work ? least_share_on_cpu : least_share) * step,
                  time_slice);
}

std::optional<Finding> Laggards::late(const Cluster& cluster, Basis basis) const {
  const bool loading = basis == Basis::some_cpu_work;
  const std::vector<Lag> found =
      lags(loading ? &Rank::loading : &Rank::unused, least_lag(basis), recurring_share);
  if (found.empty()) return loading ? late(cluster, Basis::all_cpu_work) : std::nullopt;
  const Lag& last = found.front();
  Finding finding = warning_of(found, cluster, "late-rank");
  finding.message += fmt::format(
      " spends {} a step {}, where its peers spend {}", seconds_text(last.seconds),
      loading ? "loading data" : "outside any operation", seconds_text(last.peer_seconds));
  IdleCause cause = loading ? IdleCause::data_loading : IdleCause::host;
  if (basis == Basis::device) {
    cause = main_cause(last.rank->device);
    finding.details = {
        fmt::format("Its device is idle then, mostly because of {}.", describe(Idle{cause}))};
  }
  finding.advice = cause == IdleCause::host
                       ? "Look at that rank's data loader, logging, garbage collection and host."
                       : advice_for(cause);
  return finding;
}

std::optional<Finding> Laggards::busy(const Cluster& cluster,
                                      const analysis::Ranks& explained) const {
  if (steps_ < 2) return std::nullopt;
  const double least = least_lag(Basis::device);
  std::vector<Lag> found = lags(&Rank::compute, least, steady_share);
  // A graph may hold collectives, and be long because it waits for another laggard.
  const bool alone = found.size() == 1 && lags(&Rank::unused, least, 0).empty();
  std::erase_if(found, [&](const Lag& lag) {
    return has_rank(explained, lag.rank->number) || (lag.rank->has_graph && !alone);
  });
  if (found.empty()) return std::nullopt;
  Finding finding = warning_of(found, cluster, "busy-rank");
  finding.message +=
      fmt::format(" computes for {} a step, and its peers for {}: more work, or a slower GPU",
                  seconds_text(found.front().seconds), seconds_text(found.front().peer_seconds));
  finding.advice = fmt::format(
      "Compare the ranks' tokens and sequence lengths. If they are equal, check {} for throttling "
      "and other jobs.",
      cluster.at(found.front().rank->number).describe_device());
  return finding;
}

bool Laggards::waits_differ(Basis basis) const {
  return std::ranges::any_of(peer_groups(ranks_, &Rank::compute), [&](const Peers& peers) {
    const auto [least, most] = std::ranges::minmax(peers, {}, &Rank::waiting);
    return most->waiting - least->waiting > least_lag(basis) * static_cast<double>(steps_);
  });
}

}  // namespace rankscope::profile
