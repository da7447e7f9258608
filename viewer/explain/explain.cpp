#include "viewer/explain/explain.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>

#include "formats/trace/origin.h"
#include "viewer/explain/bundles.h"
#include "viewer/explain/ending.h"
#include "viewer/explain/examiner.h"
#include "viewer/findings/coverage.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/tails.h"
#include "viewer/profile/lasting.h"
#include "viewer/resume/restarts.h"
#include "viewer/resume/seam.h"

namespace rankscope::analysis {
namespace {

// Another tool's files hold no values, and do not show how the run ended.
Report explain_imported(const Run& run, const Scope& scope) {
  const std::string ranks = counted(std::ssize(run.ranks()), "rank");
  run.reader().verify();
  Report report{.findings = find_gaps(run), .coverage = scope.coverage_of(run)};
  if (trace::origin_of(run.header()) == trace::flight_recorder_origin) {
    for (Finding& gap : report.findings) gap.advice = "Put every rank's dump in one folder.";
    Finding finding = examine_dumps(run);
    const bool failed = finding.severity == Severity::error;
    if (!failed && !finding.unjudged) finding.unjudged.emplace();
    report.findings.insert(report.findings.begin(), std::move(finding));
    report.summary =
        fmt::format("The Flight Recorder dumps of {} {}.", ranks,
                    failed ? "show a job that cannot go on" : "do not show what went wrong");
  } else {
    report.summary = fmt::format("The profiler trace of {} shows times, and no failure.", ranks);
    report.findings.insert(
        report.findings.begin(),
        lack_of_evidence(
            Unjudged{Unjudged::tensors, {}, {"the tensors' values", "the run's end"}},
            "A profiler trace holds no values, and does not show how the run ended",
            "`rankscope profile` shows where its time goes. To check values, run the job "
            "under `rankscope record`."));
  }
  return report;
}

// Checks the chunks that no step has read, to complete the list of damage. False if cancelled.
bool verify(const trace::Reader& trace, const std::function<bool()>& go_on) {
  std::atomic<bool> wanted = true;
  trace.verify([&, caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == caller && !go_on()) wanted = false;
    return wanted.load();
  });
  return wanted;
}

Finding lack_of_tensors(const Run& run) {
  const Unjudged values{Unjudged::tensors, {}, {"the tensors' values"}};
  const std::vector<std::string> omissions = describe_omissions(run);
  if (run.steps().empty() && !omissions.empty()) {
    return lack_of_evidence(values,
                            fmt::format("Nothing was recorded. {}", fmt::join(omissions, ". ")),
                            "Remove that cause, and record again.");
  }
  return lack_of_evidence(values, "No tensor was recorded, so no value could be checked",
                          "Record at the fingerprint level, with filters that match.");
}

bool is_lack_of(const Finding& finding, Unjudged::What what) {
  return finding.unjudged && finding.unjudged->what == what;
}

// It leaves more unjudged than some steps.
bool is_general_lack(const Finding& finding) {
  return finding.unjudged && !is_lack_of(finding, Unjudged::steps);
}

bool is_warning(const Finding& finding) {
  return finding.severity == Severity::warning && !finding.unjudged;
}

bool has_warning(const Report& report) { return std::ranges::any_of(report.findings, is_warning); }

// "a spike in step 80".
std::string name_warning(const Finding& warning) {
  const std::string when =
      warning.place.step ? fmt::format(" in step {}", *warning.place.step) : "";
  switch (warning.kind) {
    case Kind::spike:
      return (std::ranges::count(warning.evidence, "highest_loss", &Evidence::value_type::first) > 0
                  ? "a spike"
                  : "a lasting change") +
             when;
    case Kind::update:
      return "a warning on the weights' updates";
    case Kind::straggler:
      return "a straggler";
    case Kind::out_of_memory:
      return "growing memory";
    default:
      return "a warning";
  }
}

std::string summarise(const Run& run, const Report& report) {
  if (has_error(report.findings)) {
    const Finding& cause = report.findings.front();
    const std::string when = cause.place.step ? fmt::format(" in step {}", *cause.place.step) : "";
    return fmt::format("The run ({}) went wrong{}{}.", run.describe_layout(), when,
                       cause.kind == Kind::spike ? ", where a spike began" : "");
  }
  const std::string extent =
      fmt::format("{} on {}", counted(std::ssize(report.coverage.steps), "step"),
                  counted(run.world_size(), "rank"));
  if (report.verdict == Verdict::ok) {
    const std::string checked = counted(report.coverage.tensors, "tensor");
    const auto first = std::ranges::find_if(report.findings, is_warning);
    if (first == report.findings.end())
      return fmt::format("Nothing went wrong in {}; {} checked.", extent, checked);
    const int64_t more = std::count_if(first + 1, report.findings.end(), is_warning);
    return fmt::format("No error in {}, but {}{}; {} checked.", extent, name_warning(*first),
                       more > 0 ? " and " + counted(more, "more warning") : "", checked);
  }
  if (!narrowing_flags(report).empty())
    return fmt::format("No error in {}, but {} could not be judged.", extent,
                       describe_unjudged(report));
  return fmt::format("No error in {}, but the trace does not show enough to call the run healthy.",
                     extent);
}

// `go_on` is told how many more steps are under way.
std::optional<Report> explain_recorded(const Run& run, const Scope& scope,
                                       resume::Restarts& restarts,
                                       const std::function<bool(int)>& go_on) {
  Examiner examiner(run, scope);
  profile::LastingCosts costs(run, scope);
  examiner.observe([&](const StepView& view) {
    costs.observe(view.step);
    restarts.observe(view);
  });
  bool wanted = true;
  const auto next_step = [&] { return wanted = go_on(1); };
  Report report{.findings = examiner.examine_steps(scope.steps_of(run), next_step),
                .series = examiner.series(),
                .coverage = scope.coverage_of(run)};
  if (!wanted || !verify(run.reader(), [&] { return go_on(0); })) return std::nullopt;
  report.coverage.steps = examiner.steps_seen();
  report.coverage.tensors = examiner.tensors_seen();
  std::vector<Finding>& findings = report.findings;
  const bool failed = has_error(findings);
  for (Finding& finding : restarts.examine(run.attempt())) {
    if (!finding.place.step || scope.steps().contains(*finding.place.step))
      resume::insert_cause(std::move(finding), findings);
  }
  // Beside an error, memory that grew may be its cause, and speed is of no interest.
  if (!failed) std::ranges::move(costs.of_time(), std::back_inserter(findings));
  std::ranges::move(costs.of_memory(), std::back_inserter(findings));
  std::ranges::move(scope.gaps_of(run), std::back_inserter(findings));
  if (!failed) std::ranges::copy(examiner.gaps(), std::back_inserter(findings));
  const bool outside = !scope.steps_text().empty() && report.coverage.steps.empty();
  const bool blind = !failed && !outside && examiner.tensors_seen() == 0;
  if (blind) findings.push_back(lack_of_tensors(run));
  // Without a step, that lack has listed the omissions.
  if (auto note = note_filters(run); note && !(blind && run.steps().empty()))
    findings.push_back(std::move(*note));
  decide_verdict(report);
  report.summary = summarise(run, report);
  return report;
}

// Where another attempt could be judged, the way to narrow the scope is to choose that one.
void lay_lacks_on_attempts(std::vector<Report>& reports) {
  const auto is_flawed = [](const Report& report) {
    return std::ranges::any_of(report.findings, is_general_lack);
  };
  if (std::ranges::all_of(reports, is_flawed)) return;
  for (Report& report : reports) {
    if (!is_flawed(report)) continue;
    for (Finding& finding : report.findings) {
      if (finding.unjudged) finding.unjudged = {Unjudged::attempts, report.coverage.attempts};
    }
  }
}

// The first attempt that failed, could not be judged whole or has a warning, or else the last, with
// all that the others found, judged and left open.
Report join_attempts(std::vector<Report> reports) {
  lay_lacks_on_attempts(reports);
  auto chosen = std::ranges::find(reports, Verdict::failed, &Report::verdict);
  if (chosen == reports.end())
    chosen = std::ranges::find(reports, Verdict::inconclusive, &Report::verdict);
  if (chosen == reports.end()) chosen = std::ranges::find_if(reports, has_warning);
  if (chosen == reports.end()) {
    const auto judged = std::find_if(reports.rbegin(), reports.rend(), [](const Report& report) {
      return !report.coverage.steps.empty();
    });
    chosen = std::prev(judged == reports.rend() ? reports.end() : judged.base());
  }
  Report joined = std::move(*chosen);
  reports.erase(chosen);
  std::vector<int64_t> failed;
  for (Report& other : reports) {
    add_coverage(joined.coverage, other.coverage);
    const int64_t attempt = other.coverage.attempts.front();
    if (other.verdict == Verdict::failed) failed.push_back(attempt);
    const std::string name = fmt::format("Attempt {}", attempt);
    for (Finding& finding : other.findings) {
      if (finding.severity == Severity::note) continue;
      if (!finding.message.starts_with(name + " ")) finding.message.insert(0, name + ": ");
      finding.evidence.emplace_back("attempt", attempt);
      joined.findings.push_back(std::move(finding));
    }
  }
  if (!failed.empty()) joined.summary += fmt::format(" So did {}.", numbered("attempt", failed));
  return joined;
}

}  // namespace

void name_attempt(Report& report, uint32_t attempt, size_t attempts) {
  report.attempt = attempt;
  if (attempts > 1)
    report.summary.insert(0, fmt::format("Attempt {} ({} recorded): ", attempt, attempts));
}

Report explain(const trace::Reader& trace, const Scope& scope) {
  return *explain(trace, [](double /*share*/) { return true; }, scope);
}

std::optional<Report> explain(const trace::Reader& trace, const Progress& progress,
                              const Scope& scope) {
  resume::Restarts restarts(Run::attempts(trace));
  std::vector<Run> attempts = scope.attempts_of(trace);
  double steps = 1;  // for verifying
  for (const Run& run : attempts) steps += static_cast<double>(scope.steps_of(run).size() + 1);
  double done = 0;
  const auto go_on = [&](int begun) { return progress(std::exchange(done, done + begun) / steps); };
  std::vector<Report> reports;
  for (Run& run : attempts) {
    const bool is_recorded = trace::origin_of(run.header()).empty();
    if (is_recorded) run = without_aborted_results(run).lean();
    std::optional<Report> report =
        is_recorded ? explain_recorded(run, scope, restarts, go_on) : explain_imported(run, scope);
    if (!report) return std::nullopt;
    qualify_for_bundle(run, *report);
    decide_verdict(*report);
    name_attempt(*report, run.attempt(), restarts.attempts());
    reports.push_back(std::move(*report));
  }
  Report report = join_attempts(std::move(reports));
  if (report.verdict != Verdict::failed && !scope.steps_text().empty() &&
      report.coverage.steps.empty()) {
    report.findings.push_back(scope.lack_of_steps());
    report.summary = "No step in the scope could be judged.";
  }
  decide_verdict(report);
  return report;
}

}  // namespace rankscope::analysis
