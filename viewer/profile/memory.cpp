#include "viewer/profile/memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

constexpr size_t fewest_steps = 5;
// Fewer can rise by chance on one of many ranks, so they give only a warning.
constexpr size_t convincing_steps = 9;
constexpr double least_growth = 0.01;
constexpr size_t parts = 4;
constexpr size_t most_kept_steps = 512;
// A process also grows while its allocator warms up, and as its heap fragments.
constexpr size_t fewest_host_steps = 16;
constexpr double least_host_growth = 0.05;
constexpr double least_host_bytes = 64 << 20;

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

std::optional<Growth> growth_of(const Series& live, const auto& counts) {
  const size_t count = live.values.size();
  // The first step allocates the optimizer's state.
  if (count <= fewest_steps) return std::nullopt;
  const auto from = [&](size_t first) {
    const std::optional<Growth> growth = growth_from(live, first);
    return growth && counts(*growth) ? growth : std::nullopt;
  };
  std::optional<Growth> growth = from(1);
  // A leak can also start late.
  for (size_t tail = count / 2; !growth && tail >= 2 * convincing_steps; tail /= 2)
    growth = from(count - tail);
  return growth;
}

// Warm-up and fragmentation slow down, and a leak keeps its pace.
bool is_leak(const Series& host, const Growth& growth) {
  const auto values = std::span(host.values).last(growth.steps);
  if (values.size() + 1 < fewest_host_steps) return false;
  std::array<double, parts> lowest{};
  for (size_t part = 0; part < parts; ++part)
    lowest[part] =
        std::ranges::min(values.subspan(part * values.size() / parts, values.size() / parts));
  const double rise = (lowest.back() - lowest.front()) / (parts - 1);
  const auto slows = [&](double earlier, double later) { return later - earlier < 0.6 * rise; };
  return std::ranges::adjacent_find(lowest, slows) == lowest.end() &&
         rise * parts > std::max(least_host_bytes, least_host_growth * growth.from);
}

}  // namespace

void MemoryGrowth::Sample::add(int64_t step, std::optional<double> value) {
  if (!value || !std::isfinite(*value) || (!series.steps.empty() && series.steps.back() == step) ||
      seen++ % stride != 0)
    return;
  if (series.steps.size() == most_kept_steps) {
    for (size_t i = 0; i < most_kept_steps / 2; ++i) {
      series.steps[i] = series.steps[2 * i];
      series.values[i] = series.values[2 * i];
    }
    series.steps.resize(most_kept_steps / 2);
    series.values.resize(most_kept_steps / 2);
    stride *= 2;
  }
  series.steps.push_back(step);
  series.values.push_back(*value);
}

void MemoryGrowth::add(const Step& step) {
  for (const RankStep& rank_step : step.rank_steps) {
    const auto [entry, added] = ranks_.try_emplace(rank_step.rank());
    Rank& rank = entry->second;
    if (added) {
      const trace::Header& header = rank_step.header();
      rank.stage = find_integer(header.coordinates(), trace::dimensions::pp).value_or(0);
      if (header.recorded_by() == trace::RECORDED_BY_HOOKS)
        rank.step_of_exit = last_step_of(rank_step.process());
    }
    if (step.number == rank.step_of_exit) continue;
    rank.live.add(step.number, rank_step.metric(trace::metric_names::live_bytes));
    rank.host.add(step.number, rank_step.metric(trace::metric_names::host_bytes));
  }
}

std::optional<Finding> MemoryGrowth::of_tensors() const { return find(false); }
std::optional<Finding> MemoryGrowth::of_host() const { return find(true); }

std::optional<Finding> MemoryGrowth::find(bool on_host) const {
  Finding finding{.kind = Kind::out_of_memory, .confidence = Confidence::likely};
  std::vector<int64_t> stages;
  Ranks steady;
  Growth fastest;
  int64_t fastest_rank = -1;
  for (const auto& [number, rank] : ranks_) {
    const Series& bytes = (on_host ? rank.host : rank.live).series;
    const auto growth =
        growth_of(bytes, [&](const Growth& one) { return !on_host || is_leak(bytes, one); });
    if (!growth) {
      if (!bytes.values.empty()) add_rank(steady, number);
      continue;
    }
    add_rank(finding.ranks, number);
    add_rank(stages, rank.stage);
    if (fastest_rank < 0 || growth->per_step() > fastest.per_step()) {
      fastest = *growth;
      fastest_rank = number;
    }
  }
  if (finding.ranks.empty()) return std::nullopt;

  const bool only_some_stages = std::ranges::any_of(
      ranks_, [&](const auto& rank) { return !has_rank(stages, rank.second.stage); });
  if (on_host || fastest.steps < convincing_steps) finding.severity = Severity::warning;
  finding.place.step = fastest.first_step;
  finding.message =
      fmt::format("{} memory grows by {} a step on {}{}", on_host ? "Resident" : "Live",
                  bytes_text(fastest.per_step()), name_ranks(finding.ranks),
                  only_some_stages ? ", in " + numbered("stage", stages) : "");
  finding.details = {fmt::format("Rank {} went from {} in step {} to {} in step {}.", fastest_rank,
                                 bytes_text(fastest.from), fastest.first_step,
                                 bytes_text(fastest.to), fastest.last_step)};
  if (!steady.empty())
    finding.details.push_back(fmt::format("It does not grow on {}.", name_ranks(steady)));
  finding.evidence = {{"cause", std::string("growing-memory")},
                      {"bytes_per_step", fastest.per_step()},
                      {"stages", stages},
                      {"metric", std::string(on_host ? trace::metric_names::host_bytes
                                                     : trace::metric_names::live_bytes)}};
  finding.advice =
      "Look for tensors that outlive their step there: losses or outputs kept for logging, sent "
      "buffers that are never released, a cache without a limit.";
  return finding;
}

}  // namespace rankscope::profile
