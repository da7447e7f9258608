#include "viewer/profile/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/base/terminal.h"
#include "formats/trace/conventions.h"
#include "formats/trace/origin.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/trimming.h"
#include "viewer/profile/balance.h"
#include "viewer/profile/laggards.h"
#include "viewer/profile/memory.h"
#include "viewer/profile/notes.h"
#include "viewer/profile/profiler.h"
#include "viewer/profile/stragglers.h"
#include "viewer/profile/totals.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

// With this many steps after it, the first is left out of the means as a warm-up.
constexpr int64_t steps_after_warm_up = 2;

void add_point(Series& series, int64_t step, std::optional<double> value) {
  if (!value || !std::isfinite(*value) || (!series.steps.empty() && series.steps.back() == step))
    return;
  series.steps.push_back(step);
  series.values.push_back(*value);
}

// Ranks that waited for a straggler, or for one that did.
void add_victims(const std::vector<Wait>& waits, std::vector<Finding>& stragglers) {
  Ranks culprits;
  for (const Finding& finding : stragglers) add_rank(culprits, finding.ranks.front());
  std::multimap<int64_t, int64_t> waiters;
  for (const Wait& wait : waits) waiters.emplace(wait.waits_for, wait.rank);
  for (Finding& finding : stragglers) {
    for (Ranks open = finding.ranks; !open.empty();) {
      const auto [first, last] = waiters.equal_range(open.back());
      open.pop_back();
      for (auto wait = first; wait != last; ++wait) {
        if (has_rank(culprits, wait->second) || has_rank(finding.victims, wait->second)) continue;
        add_rank(finding.victims, wait->second);
        open.push_back(wait->second);
      }
    }
  }
}

// A host is slow wherever it waits for its GPU, which may itself be waiting for another rank.
void cast_doubt(Finding& straggler) {
  straggler.severity = Severity::warning;
  straggler.confidence = Confidence::unknown;
  leave_open(straggler, Ranks(straggler.ranks));
  straggler.message.insert(0, "In the host's times, ");
  straggler.advice =
      "The host may only have waited there, for its GPU or for another rank. Record kernels to "
      "tell.";
}

struct Means {
  Totals totals;
  Laggards laggards;

  void add(const std::vector<RankTiming>& timings, const Cluster& cluster) {
    totals.add(timings, cluster);
    laggards.add(timings, cluster);
  }
  [[nodiscard]] int64_t steps() const { return totals.steps(); }
};

// Steps whose times are of one kind.
struct Tally {
  std::vector<int64_t> steps;
  Means first_steps;  // for a run too short to leave out a warm-up
  Means later_steps;
  Stragglers stragglers;
  Balance balance;
};

class Profiler {
 public:
  // Times the steps in the scope.
  Profiler(const Run& run, const Scope& scope) : run_(run), scope_(scope) {
    for (const int64_t rank : run.ranks()) {
      const trace::Header& header = *run.header_of(rank);
      const RankFacts& facts =
          cluster_[rank] = {run.describe_rank(rank), header.host(),
                            find_integer(header.coordinates(), trace::dimensions::pp).value_or(0)};
      profile_.ranks.push_back({.rank = rank, .name = facts.name, .stage = facts.stage});
    }
    profile_.trace = run.reader().folder();
    profile_.layout = run.describe_layout();
    time_steps(run, scope.steps_of(run), std::bind_front(&Profiler::add, this));
  }

  void add(const Step& step, const std::vector<RankTiming>& timings) {
    for (const RankStep& rank_step : step.rank_steps) {
      RankProfile& rank =
          *std::ranges::lower_bound(profile_.ranks, rank_step.rank(), {}, &RankProfile::rank);
      add_point(rank.live_bytes, step.number, rank_step.metric(trace::metric_names::live_bytes));
      add_point(rank.peak_bytes, step.number, rank_step.metric(trace::metric_names::peak_bytes));
    }
    memory_.add(step);
    if (!step.finished()) {
      unfinished_.push_back(step.number);
      return;
    }
    StepCalls calls;
    StepCalls host_calls;
    double seconds = 0;
    bool by_host = false;
    for (const RankTiming& timing : timings) {
      const int64_t rank = timing.rank_step->rank();
      if (timing.evaluation > 0) {
        double& longest = evaluations_[step.number];
        longest = std::max(longest, timing.evaluation);
      }
      add_calls(timing, timing.timer == Timer::host ? host_calls : calls);
      seconds += timing.times.total() / static_cast<double>(timings.size());
      cluster_[rank].has_device |= timing.timer != Timer::cpu;
      has_operations_ =
          has_operations_ || (timing.timer == Timer::device && timing.times.compute > 0);
      if (timing.timer == Timer::device) profile_.timer = Timer::device;
      if (timing.timer == Timer::device && !timing.kernels.empty())
        cluster_[rank].gpu = timing.kernels.front().record->launch().device().index();
      if (timing.timer != Timer::host) {
        compute_seconds_ += timing.times.compute;
        continue;
      }
      by_host = true;
      add_rank(untimed_ranks_, rank);
    }
    if (seconds == 0) return;
    has_operations_ = has_operations_ || !calls.empty() || !host_calls.empty();
    sound_.stragglers.add(step.number, calls);
    by_host_.stragglers.add(step.number, host_calls);
    Tally& tally = by_host ? by_host_ : sound_;
    tally.steps.push_back(step.number);
    tally.balance.add(by_host ? host_calls : calls, cluster_);
    if (!profile_.step_seconds.steps.empty()) tally.later_steps.add(timings, cluster_);
    if (tally.first_steps.steps() < steps_after_warm_up) tally.first_steps.add(timings, cluster_);
    add_point(profile_.step_seconds, step.number, seconds);
  }

  Result finish(const std::vector<int64_t>& earlier_attempts) && {
    // A mean over both kinds of time would be neither.
    const bool by_host = sound_.later_steps.steps() == 0 && !by_host_.steps.empty();
    if (by_host) profile_.timer = Timer::host;
    const Tally& tally = by_host ? by_host_ : sound_;
    const bool warmed_up = tally.later_steps.steps() >= steps_after_warm_up;
    const Means& means = warmed_up ? tally.later_steps : tally.first_steps;
    means.totals.fill(profile_);
    if (warmed_up) profile_.warm_up_step = profile_.step_seconds.steps.front();

    Report report{.findings = sound_.stragglers.findings(cluster_),
                  .coverage = scope_.coverage_of(run_)};
    report.coverage.steps = scope_.steps_of(run_);
    std::vector<Finding>& findings = report.findings;
    add_victims(profile_.waits, findings);
    Ranks slow;
    for (const Finding& finding : findings) {
      if (finding.severity == Severity::error) add_rank(slow, finding.ranks.front());
    }
    if (!by_host_.steps.empty()) findings.push_back(note_missing_times());
    if (by_host) {
      for (Finding& straggler : by_host_.stragglers.findings(cluster_)) {
        cast_doubt(straggler);
        findings.push_back(std::move(straggler));
      }
    }
    std::optional<Finding> growth = memory_.of_tensors();
    if (!growth) growth = memory_.of_host();
    if (growth) findings.push_back(std::move(*growth));
    const std::vector<Finding> gaps = find_all_gaps();
    findings.insert(findings.end(), gaps.begin(), gaps.end());
    // Lost records would look like less work.
    if (gaps.empty()) std::ranges::move(tally.balance.findings(), std::back_inserter(findings));
    if (auto deleted = note_trimming(run_, scope_.steps())) findings.push_back(std::move(*deleted));
    if (!earlier_attempts.empty()) {
      findings.push_back(
          lack_of_evidence(Unjudged{Unjudged::attempts, earlier_attempts},
                           fmt::format("Only attempt {} was timed, and not {}", run_.attempt(),
                                       numbered("attempt", earlier_attempts)),
                           "Choose one with --attempt."));
      findings.back().kind = Kind::config;
    }
    if (!evaluations_.empty()) findings.push_back(note_evaluations());
    if (auto note = note_bubble(profile_)) findings.push_back(std::move(*note));
    const bool on_device = profile_.timer == Timer::device;
    if (!by_host) {
      if (auto late = means.laggards.late(cluster_, basis())) findings.push_back(std::move(*late));
    }
    if (on_device && gaps.empty() && !tally.balance.has_uneven_ranks()) {
      if (auto busy = means.laggards.busy(cluster_, slow)) findings.push_back(std::move(*busy));
    }
    if (on_device) std::ranges::move(note_device_use(profile_), std::back_inserter(findings));
    decide_verdict(report);
    report.summary = summary(report, means.laggards);
    return {std::move(report), {std::move(profile_)}};
  }

 private:
  [[nodiscard]] Laggards::Basis basis() const {
    if (profile_.timer == Timer::device) return Laggards::Basis::device;
    return trace::origin_of(run_.header()) == trace::profiler_origin
               ? Laggards::Basis::all_cpu_work
               : Laggards::Basis::some_cpu_work;
  }

  [[nodiscard]] Finding note_missing_times() const {
    const std::string where = run_.ranks().size() > 1 ? " on " + name_ranks(untimed_ranks_) : "";
    Finding finding =
        profile_.timer == Timer::host
            ? lack_of_evidence(
                  fmt::format(
                      "The GPU's kernels have no times{}, so the times are the host's: they "
                      "show where it launches and waits, not what the GPU does",
                      where),
                  "Record without --no-kernels and without another profiler, and let the job end "
                  "by itself.")
            : config_note(fmt::format("The means leave out {}, in which the GPU's kernels have no "
                                      "times{}",
                                      numbered("step", by_host_.steps), where),
                          "Kernels are not timed while the job's own profiler runs, or just before "
                          "a crash.");
    finding.kind = Kind::config;
    finding.evidence = {{"cause", std::string("host-times")}, {"steps", by_host_.steps}};
    return finding;
  }

  [[nodiscard]] Finding note_evaluations() const {
    std::vector<int64_t> steps;
    double seconds = 0;
    for (const auto& [step, own] : evaluations_) {
      steps.push_back(step);
      seconds += own;
    }
    Finding note = config_note(
        fmt::format("The times are those of training, without {} of long evaluation in {}",
                    seconds_text(seconds), numbered("step", steps)));
    note.evidence = {{"cause", std::string("evaluation")}, {"steps", steps}, {"seconds", seconds}};
    return note;
  }

  [[nodiscard]] std::vector<Finding> find_all_gaps() const {
    std::vector<Finding> gaps = find_gaps(run_);
    scope_.narrow(gaps);
    if (!scope_.steps_text().empty() && scope_.steps_of(run_).empty()) {
      gaps.push_back(scope_.lack_of_steps());
      return gaps;
    }
    const std::string explain = fmt::format("`rankscope explain {}` says why.",
                                            text::shell_word(run_.reader().folder().string()));
    const bool ended_badly = std::ranges::any_of(
        run_.processes(), [&](size_t index) { return !ended_well(run_.process(index)); });
    if (!unfinished_.empty()) {
      gaps.push_back(lack_of_evidence(Unjudged{Unjudged::steps, unfinished_},
                                      fmt::format("Not every rank finished {}, which is left out",
                                                  numbered("step", unfinished_)),
                                      explain));
    } else if (ended_badly && run_.steps().empty()) {
      gaps.push_back(lack_of_evidence("The run failed, or has not ended yet", explain));
    } else if (ended_badly && scope_.steps().overlaps(run_.steps().back(), INT64_MAX)) {
      gaps.push_back(lack_of_evidence(Unjudged{Unjudged::steps, {run_.steps().back()}},
                                      "The run failed, or has not ended yet", explain));
    }
    if (!has_operations_) {
      gaps.push_back(lack_of_evidence("No operation was recorded in a finished step",
                                      "Record whole steps, with filters that match them."));
    }
    return gaps;
  }

  [[nodiscard]] std::string summary(const Report& report, const Laggards& laggards) const {
    if (profile_.steps == 0) return "The trace holds no finished step to time.";
    const bool none_slow = std::ranges::find(report.findings, Kind::straggler, &Finding::kind) ==
                               report.findings.end() &&
                           !laggards.waits_differ(basis()) &&
                           sound_.stragglers.compared_seconds() > compute_seconds_ / 2;
    return fmt::format(
        "A step takes {} ({}; mean of {}{}).{}", seconds_text(profile_.times.total()),
        profile_.layout, counted(profile_.steps, "step"),
        profile_.warm_up_step ? " after the first" : "",
        profile_.timer == Timer::host             ? " The times are the host's, not the GPU's."
        : report.verdict == Verdict::inconclusive ? " The trace does not show the whole run."
        : none_slow                               ? " No rank stands out as slow."
                                                  : "");
  }

  const Run& run_;
  const Scope& scope_;
  Cluster cluster_;
  Profile profile_;
  MemoryGrowth memory_;
  Tally sound_;
  Tally by_host_;  // some rank's GPU has no times
  Ranks untimed_ranks_;
  std::vector<int64_t> unfinished_;
  std::map<int64_t, double> evaluations_;  // seconds by step
  double compute_seconds_ = 0;             // of all ranks, in all steps
  bool has_operations_ = false;
};

}  // namespace

Result profile_attempt(const Run& run, const Scope& scope) {
  return Profiler(run, scope).finish({});
}

Result profile(const trace::Reader& trace, const Scope& scope) {
  const std::vector<Run> attempts = scope.attempts_of(trace);
  const Run& run = attempts.back();
  std::vector<int64_t> earlier;
  for (const Run& other : attempts) {
    if (&other != &run && !scope.steps_of(other).empty()) earlier.push_back(other.attempt());
  }
  Profiler profiler(run, scope);
  trace.verify();
  return std::move(profiler).finish(earlier);
}

}  // namespace rankscope::profile
