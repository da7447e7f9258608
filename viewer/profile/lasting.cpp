#include "viewer/profile/lasting.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/base/parallel.h"
#include "formats/base/terminal.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/launches.h"
#include "viewer/profile/profiler.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

constexpr size_t fewest_steps = 4;
constexpr size_t longest_stretch = 12;
constexpr size_t most_stretches = 3;
// Timing a record costs several times as much as examining it. A larger trace pays with a share.
constexpr uint64_t affordable_records = 200'000;
constexpr uint64_t affordable_share = 32;

// A finding must hold in this share of the timed steps, and in no fewer than this.
constexpr double lasting_share = 0.75;
constexpr double fewest_lasting_steps = 3;
// What it must cost in each. Processes on a CPU lose their cores for many time slices.
constexpr double least_share = 0.1;
constexpr double least_seconds_on_cpu = 0.02;
// Some imbalance lies in every mixture of experts, pipeline and batch of uneven samples.
constexpr double least_share_of_imbalance = 0.25;

size_t count_affordable_steps(const Run& run) {
  uint64_t records = 0;
  for (const trace::Process& process : run.members()) {
    for (const trace::ChunkSummary& chunk : process.chunks) records += chunk.record_count();
  }
  const uint64_t in_step = records / std::max<size_t>(run.steps().size(), 1) + 1;
  return std::clamp<size_t>(std::max(affordable_records, records / affordable_share) / in_step,
                            fewest_steps, most_stretches * longest_stretch);
}

// In collectives, and in the kernels launched within them.
double nanoseconds_communicating(const RankStep& rank_step) {
  double on_host = 0;
  double on_device = 0;
  uint64_t call = 0;
  for (const Record& record : rank_step.records()) {
    if (record.has_collective()) {
      call = record.id();
    } else if (!record.has_launch() || call == 0 || record.scope() != call) {
      continue;
    }
    const Record* end = rank_step.end_of(record);
    if (end != nullptr && has_device_times(*end)) {
      on_device += static_cast<double>(end->completion().device_end_ns() -
                                       end->completion().device_start_ns());
    } else if (end != nullptr && record.has_collective()) {
      on_host += static_cast<double>(end->time_ns() - record.time_ns());
    }
  }
  return on_device > 0 ? on_device : on_host;
}

// Nobody holds the others up if all spend as long in collectives.
bool waits_evenly(const Step& step, uint64_t step_ns) {
  std::vector<double> times(step.rank_steps.size());
  parallel_for(times.size(),
               [&](size_t i) { times[i] = nanoseconds_communicating(step.rank_steps[i]); });
  const auto [least, most] = std::ranges::minmax(times);
  return least > 0 && most - least < least_share / 2 * static_cast<double>(step_ns);
}

template <typename Type>
const Type* fact_of(const Finding& finding, std::string_view key) {
  const auto fact = std::ranges::find(finding.evidence, key, &Evidence::value_type::first);
  return fact == finding.evidence.end() ? nullptr : std::get_if<Type>(&fact->second);
}

bool is_lasting_and_material(const Finding& finding, const Profile& profile) {
  if (finding.severity == Severity::note || finding.confidence == Confidence::unknown ||
      finding.unjudged || profile.timer == Timer::host)
    return false;
  const auto timed = static_cast<double>(profile.steps);
  const auto* lost = fact_of<double>(finding, "lost_seconds");
  const auto* factor = fact_of<double>(finding, "factor");
  const auto* steps = fact_of<std::vector<int64_t>>(finding, "steps");
  const auto* long_steps = fact_of<int64_t>(finding, "long_steps");
  const auto is_material = [&](double seconds, double share) {
    return seconds >= share * profile.spread.median &&
           (profile.timer == Timer::device || seconds >= least_seconds_on_cpu);
  };
  const auto lasts = [&](auto count) {
    return static_cast<double>(count) >= std::max(fewest_lasting_steps, lasting_share * timed);
  };
  if (lost != nullptr && steps != nullptr) {
    return lasts(steps->size()) &&
           is_material(*lost / static_cast<double>(steps->size()), least_share);
  }
  if (lost != nullptr && long_steps != nullptr) {
    // A loader's workers may run dry only every few steps, which a device's times show reliably.
    return lasts(profile.timer == Timer::device ? profile.steps : *long_steps) &&
           is_material(*lost, least_share);
  }
  return factor != nullptr && lasts(profile.steps) &&
         is_material((*factor - 1) * profile.times.compute, least_share_of_imbalance);
}

bool is_same_cost(const Finding& a, const Finding& b) {
  return a.kind == b.kind && a.ranks == b.ranks;
}

}  // namespace

LastingCosts::LastingCosts(const Run& run, const Scope& scope)
    : run_(run),
      scope_(scope),
      affordable_steps_(count_affordable_steps(run)),
      stretch_(std::min(affordable_steps_, longest_stretch)),
      is_even_(affordable_steps_ < longest_stretch) {}

void LastingCosts::observe(const Step& step) {
  memory_.add(step);
  if (step.rank_steps.size() < 2) return;
  uint64_t time = 0;
  for (const RankStep& rank_step : step.rank_steps) {
    const std::vector<Record>& records = rank_step.records();
    if (!records.empty())
      time = std::max(time, records.back().time_ns() - records.front().time_ns());
  }
  latest_.emplace_back(step.number, time);
  if (latest_.size() > stretch_) latest_.pop_front();
  // By its quickest step, which no checkpoint or evaluation raises.
  const uint64_t least = std::ranges::min(latest_ | std::views::values);
  const bool is_slowest = latest_.size() == stretch_ && least > slowest_time_;
  // Timing even a few steps of a large job would double the memory that examining it takes.
  constexpr int64_t interval = 16;
  if (is_even_ && (is_slowest || step.number % interval == interval - 1))
    is_even_ = waits_evenly(step, time);
  if (!is_slowest) return;
  slowest_time_ = least;
  slowest_start_ = latest_.front().first;
}

std::vector<Finding> LastingCosts::of_memory() const {
  std::optional<Finding> growth = memory_.of_tensors();
  // A warning of `profile` rests on too few steps.
  if (!growth || growth->severity != Severity::error) growth = memory_.of_host();
  if (!growth) return {};
  growth->severity = Severity::warning;
  return {std::move(*growth)};
}

std::vector<std::vector<int64_t>> LastingCosts::choose_stretches() const {
  const std::vector<int64_t> steps = scope_.steps_of(run_);
  if (steps.size() <= stretch_) return {steps};
  const size_t last = steps.size() - stretch_;
  const auto slowest =
      static_cast<size_t>(std::ranges::lower_bound(steps, slowest_start_) - steps.begin());
  std::vector<size_t> starts;
  std::vector<std::vector<int64_t>> stretches;
  for (const size_t start : {std::min(slowest, last), last, size_t{0}}) {
    const auto is_close = [&](size_t other) {
      return std::max(start, other) - std::min(start, other) < stretch_ / 2;
    };
    if ((starts.size() + 1) * stretch_ > affordable_steps_ || std::ranges::any_of(starts, is_close))
      continue;
    starts.push_back(start);
    const auto some = std::span(steps).subspan(start, stretch_);
    stretches.emplace_back(some.begin(), some.end());
  }
  return stretches;
}

std::vector<Finding> LastingCosts::of_time() const {
  std::vector<Finding> findings;
  if (run_.ranks().size() < 2 || (is_even_ && slowest_time_ > 0)) return findings;
  for (const std::vector<int64_t>& steps : choose_stretches()) {
    if (static_cast<double>(steps.size()) < fewest_lasting_steps) continue;
    Result result = profile_attempt(run_.full(), Scope(spell_steps(steps)));
    for (Finding& finding : result.report.findings) {
      if (!is_lasting_and_material(finding, result.runs.front()) ||
          std::ranges::any_of(findings, std::bind_front(is_same_cost, std::cref(finding))))
        continue;
      finding.severity = Severity::warning;
      finding.details.push_back(fmt::format("That is from {}; `rankscope profile {}` says more.",
                                            numbered("step", steps),
                                            text::shell_word(run_.reader().folder().string())));
      findings.push_back(std::move(finding));
    }
  }
  return findings;
}

}  // namespace rankscope::profile
