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
#include "viewer/profile/memory.h"
#include "viewer/profile/stragglers.h"
#include "viewer/profile/totals.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

// With this many steps after it, the first is left out of the means as a warm-up.
constexpr int64_t steps_after_warm_up = 2;
constexpr double large_bubble = 0.25;
constexpr double large_share = 0.25;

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

std::optional<Finding> note_bubble(const std::optional<Pipeline>& pipeline) {
  if (!pipeline || std::min(pipeline->ideal_bubble, pipeline->bubble) < large_bubble)
    return std::nullopt;
  return Finding{.kind = Kind::config,
                 .severity = Severity::note,
                 .message = fmt::format(
                     "With {} and {}, even equal stages idle for {:.0f}% of a step",
                     counted(pipeline->stages, "stage"),
                     counted(pipeline->microbatches, "microbatch"), 100 * pipeline->ideal_bubble),
                 .evidence = {{"cause", std::string("pipeline-bubble")},
                              {"bubble", pipeline->bubble},
                              {"ideal_bubble", pipeline->ideal_bubble}},
                 .advice = "Use more or smaller microbatches, or fewer stages."};
}

// Only where the trace has every kernel, so that what is left of a step is truly idle.
std::vector<Finding> note_device_use(const Times& times) {
  std::vector<Finding> notes;
  const auto note = [&](double seconds, std::string cause, std::string_view what,
                        std::string advice) {
    const double share = seconds / times.total();
    if (!(share >= large_share)) return;
    notes.push_back({.kind = Kind::config,
                     .severity = Severity::note,
                     .message = fmt::format("{} for {:.0f}% of a step", what, 100 * share),
                     .evidence = {{"cause", std::move(cause)}, {"share", share}},
                     .advice = std::move(advice)});
  };
  note(times.other, "idle-device", "The device runs nothing",
       "The host does not keep it fed. Look for synchronisations and a slow data loader, or use "
       "larger batches or CUDA graphs. The profiler's own overhead adds to this.");
  note(times.communication + times.waiting, "exposed-communication",
       "The device runs only collectives",
       "Overlap them with compute or make them smaller, and see whether one rank comes late.");
  return notes;
}

// A rank that others wait for because it spends longer outside any operation, as in a data loader.
std::optional<Finding> find_late_rank(const Profile& profile) {
  if (profile.ranks.size() < 2) return std::nullopt;
  const RankProfile& late = *std::ranges::max_element(profile.ranks, {}, &RankProfile::waited_for);
  double peers_other = 0;
  for (const RankProfile& rank : profile.ranks) {
    if (&rank != &late) peers_other = std::max(peers_other, rank.times.other);
  }
  const double lost = std::min(late.times.other - peers_other, late.waited_for);
  if (lost <= large_share * profile.times.total()) return std::nullopt;
  return Finding{
      .kind = Kind::straggler,
      .severity = Severity::warning,
      .confidence = Confidence::likely,
      .ranks = {late.rank},
      .message = fmt::format("Others wait for {}, which spends {} a step outside any operation, "
                             "where they spend at most {}",
                             late.name, seconds_text(late.times.other), seconds_text(peers_other)),
      .evidence = {{"cause", std::string("late-rank")}, {"lost_seconds", lost}},
      .advice = "Look at that rank's data loader, logging, garbage collection and host."};
}

class Profiler {
 public:
  explicit Profiler(const Run& run) : run_(run) {
    for (const int64_t rank : run.ranks()) {
      const trace::Header& header = *run.header_of(rank);
      const RankFacts& facts =
          cluster_[rank] = {run.describe_rank(rank), header.host(),
                            find_integer(header.coordinates(), trace::dimensions::pp).value_or(0)};
      profile_.ranks.push_back({.rank = rank, .name = facts.name, .stage = facts.stage});
    }
    profile_.trace = run.reader().folder();
    profile_.layout = run.describe_layout();
  }

  void add(const Step& step) {
    for (const RankStep& rank_step : step.rank_steps) {
      RankProfile& rank =
          *std::ranges::lower_bound(profile_.ranks, rank_step.rank(), {}, &RankProfile::rank);
      add_point(rank.live_bytes, step.number, rank_step.metric(trace::metric_names::live_bytes));
      add_point(rank.peak_bytes, step.number, rank_step.metric(trace::metric_names::peak_bytes));
    }
    if (!step.finished()) {
      unfinished_.push_back(step.number);
      return;
    }
    const std::vector<RankTiming> timings = time_step(step);
    StepCalls calls;
    double seconds = 0;
    for (const RankTiming& timing : timings) {
      add_calls(timing, calls);
      seconds += timing.times.total() / static_cast<double>(timings.size());
      cluster_[timing.rank_step->rank()].has_device |= timing.has_device;
    }
    if (seconds == 0) return;
    has_operations_ = has_operations_ || !calls.empty();
    add_point(profile_.step_seconds, step.number, seconds);
    stragglers_.add(step.number, calls);
    balance_.add(calls, cluster_);
    if (all_steps_.steps() > 0) later_steps_.add(timings, cluster_);
    if (all_steps_.steps() < steps_after_warm_up) all_steps_.add(timings, cluster_);
  }

  Result finish() && {
    const bool warmed_up = later_steps_.steps() >= steps_after_warm_up;
    (warmed_up ? later_steps_ : all_steps_).fill(profile_);
    if (warmed_up) profile_.warm_up_step = profile_.step_seconds.steps.front();

    Report report{.findings = stragglers_.findings(cluster_)};
    std::vector<Finding>& findings = report.findings;
    add_victims(profile_.waits, findings);
    if (auto growth = find_growth(profile_.ranks)) findings.push_back(std::move(*growth));
    const std::vector<Finding> gaps = find_all_gaps();
    findings.insert(findings.end(), gaps.begin(), gaps.end());
    // Lost records would look like less work.
    if (gaps.empty()) std::ranges::move(balance_.findings(), std::back_inserter(findings));
    if (auto note = analysis::note_trimming(run_)) findings.push_back(std::move(*note));
    if (auto note = note_bubble(profile_.pipeline)) findings.push_back(std::move(*note));
    if (trace::origin_of(run_.header()) == trace::profiler_origin) {
      if (auto late = find_late_rank(profile_)) findings.push_back(std::move(*late));
      if (cluster_.begin()->second.has_device)
        std::ranges::move(note_device_use(profile_.times), std::back_inserter(findings));
    }
    sort_by_severity(findings);

    report.verdict = has_error(findings) ? Verdict::failed
                     : gaps.empty()      ? Verdict::ok
                                         : Verdict::inconclusive;
    report.summary = summary(report);
    return {std::move(report), {std::move(profile_)}};
  }

 private:
  [[nodiscard]] std::vector<Finding> find_all_gaps() const {
    std::vector<Finding> gaps = find_gaps(run_);
    const std::string explain = fmt::format("`rankscope explain {}` says why.",
                                            text::shell_word(run_.reader().folder().string()));
    const bool ended_badly = std::ranges::any_of(
        run_.processes(), [&](size_t index) { return !ended_well(run_.process(index)); });
    if (!unfinished_.empty()) {
      gaps.push_back(lack_of_evidence(fmt::format("Not every rank finished {}, which is left out",
                                                  numbered("step", unfinished_)),
                                      explain));
    } else if (ended_badly) {
      gaps.push_back(lack_of_evidence("The run failed, or has not ended yet", explain));
    }
    if (!has_operations_) {
      gaps.push_back(lack_of_evidence("No operation was recorded in a finished step",
                                      "Record whole steps, with filters that match them."));
    }
    return gaps;
  }

  [[nodiscard]] std::string summary(const Report& report) const {
    if (profile_.steps == 0) return "The trace holds no finished step to time.";
    const bool none_slow = std::ranges::find(report.findings, Kind::straggler, &Finding::kind) ==
                           report.findings.end();
    return fmt::format(
        "A step takes {} ({}; mean of {}{}).{}", seconds_text(profile_.times.total()),
        profile_.layout, counted(profile_.steps, "step"),
        profile_.warm_up_step ? " after the first" : "",
        report.verdict == Verdict::inconclusive ? " The trace does not show the whole run."
        : none_slow && stragglers_.compared()   ? " No rank stands out as slow."
                                                : "");
  }

  const Run& run_;
  Cluster cluster_;
  Profile profile_;
  Totals all_steps_;  // the first steps, for a run too short to leave out a warm-up
  Totals later_steps_;
  Stragglers stragglers_;
  Balance balance_;
  std::vector<int64_t> unfinished_;
  bool has_operations_ = false;
};

}  // namespace

Result profile(const trace::Reader& trace) {
  const std::vector<Run> attempts = Run::attempts(trace);
  const Run& run = attempts.back();
  Profiler profiler(run);
  for (const int64_t number : run.steps()) profiler.add(load_step(run, number));
  trace.verify();
  return std::move(profiler).finish();
}

}  // namespace rankscope::profile
