#include "viewer/profile/memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/findings/phrases.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

constexpr size_t fewest_steps = 5;
// Fewer can rise by chance on one of many ranks, so they give only a warning.
constexpr size_t convincing_steps = 9;
constexpr double least_growth = 0.01;
constexpr size_t parts = 4;

struct Growth {
  int64_t first_step = 0;
  int64_t last_step = 0;
  double from = 0;
  double to = 0;
  size_t steps = 0;

  [[nodiscard]] double per_step() const {
    return (to - from) / static_cast<double>(last_step - first_step);
  }
};

// Each quarter's lowest value must pass the previous quarter's median. That rules out a cache that
// fills once, a single jump, and sizes that follow the batch.
std::optional<Growth> growth_from(const Series& live, size_t first) {
  const size_t count = live.values.size() - first;
  double earlier_median = -HUGE_VAL;
  for (size_t part = 0; part < parts; ++part) {
    std::vector<double> values(live.values.begin() + first + part * count / parts,
                               live.values.begin() + first + (part + 1) * count / parts);
    std::ranges::sort(values);
    if (values.front() <= earlier_median) return std::nullopt;
    earlier_median = values[values.size() / 2];
  }
  while (first + 2 < live.values.size() && live.values[first + 1] <= live.values[first]) ++first;
  const Growth growth{live.steps[first], live.steps.back(), live.values[first], live.values.back(),
                      count};
  if (growth.to <= growth.from * (1 + least_growth)) return std::nullopt;
  return growth;
}

std::optional<Growth> growth_of(const Series& live) {
  const size_t count = live.values.size();
  // The first step allocates the optimizer's state.
  if (count <= fewest_steps) return std::nullopt;
  std::optional<Growth> growth = growth_from(live, 1);
  // A leak can also start late.
  for (size_t tail = count / 2; !growth && tail >= 2 * convincing_steps; tail /= 2)
    growth = growth_from(live, count - tail);
  return growth;
}

}  // namespace

std::optional<Finding> find_growth(const std::vector<RankProfile>& ranks) {
  Finding finding{.kind = Kind::out_of_memory, .confidence = Confidence::likely};
  std::vector<int64_t> stages;
  Ranks steady;
  Growth fastest;
  int64_t fastest_rank = -1;
  for (const RankProfile& rank : ranks) {
    const auto growth = growth_of(rank.live_bytes);
    if (!growth) {
      if (!rank.live_bytes.values.empty()) add_rank(steady, rank.rank);
      continue;
    }
    add_rank(finding.ranks, rank.rank);
    add_rank(stages, rank.stage);
    if (fastest_rank < 0 || growth->per_step() > fastest.per_step()) {
      fastest = *growth;
      fastest_rank = rank.rank;
    }
  }
  if (finding.ranks.empty()) return std::nullopt;

  const bool only_some_stages = std::ranges::any_of(
      ranks, [&](const RankProfile& rank) { return !has_rank(stages, rank.stage); });
  if (fastest.steps < convincing_steps) finding.severity = Severity::warning;
  finding.place.step = fastest.first_step;
  finding.message = fmt::format("Live memory grows by {} a step on {}{}",
                                bytes_text(fastest.per_step()), name_ranks(finding.ranks),
                                only_some_stages ? ", in " + numbered("stage", stages) : "");
  finding.details = {fmt::format("Rank {} went from {} in step {} to {} in step {}.", fastest_rank,
                                 bytes_text(fastest.from), fastest.first_step,
                                 bytes_text(fastest.to), fastest.last_step)};
  if (!steady.empty())
    finding.details.push_back(fmt::format("It does not grow on {}.", name_ranks(steady)));
  finding.evidence = {{"cause", std::string("growing-memory")},
                      {"bytes_per_step", fastest.per_step()},
                      {"stages", stages}};
  finding.advice =
      "Look for tensors that outlive their step there: losses or outputs kept for logging, sent "
      "buffers that are never released, a cache without a limit.";
  return finding;
}

}  // namespace rankscope::profile
