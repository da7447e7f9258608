#include "viewer/analysis/explain/explain.h"

#include <fmt/format.h>

#include "viewer/analysis/explain/examiner.h"
#include "viewer/analysis/words.h"

namespace rankscope::analysis {
namespace {

Report explain_attempt(const Run& run) {
  Examiner examiner(run);
  Report report{.findings = examiner.examine_steps(run.steps()), .series = examiner.series()};
  std::vector<Finding> lacks = find_gaps(run);
  const std::string extent = fmt::format("{} on {}", counted(std::ssize(run.steps()), "step"),
                                         counted(run.world_size(), "rank"));
  if (has_error(report.findings)) {
    report.verdict = Verdict::failed;
    const auto step = report.findings.front().place.step;
    report.summary =
        step ? fmt::format("The run ({}) went wrong in step {}.", run.describe_layout(), *step)
             : fmt::format("The run ({}) went wrong.", run.describe_layout());
  } else {
    lacks.insert(lacks.end(), examiner.doubts().begin(), examiner.doubts().end());
    if (examiner.tensors_seen() == 0) {
      lacks.push_back({.kind = Kind::damaged_trace,
                       .severity = Severity::warning,
                       .message = "No tensor was recorded, so no value could be checked",
                       .advice = "Record at the fingerprint level, with filters that match."});
    }
    report.verdict = lacks.empty() ? Verdict::ok : Verdict::inconclusive;
    report.summary =
        lacks.empty()
            ? fmt::format("Nothing went wrong in {}; {} checked.", extent,
                          counted(examiner.tensors_seen(), "tensor"))
            : fmt::format(
                  "No error in {}, but the trace does not show enough to call the run healthy.",
                  extent);
  }
  report.findings.insert(report.findings.end(), lacks.begin(), lacks.end());
  if (auto note = note_filters(run)) report.findings.push_back(std::move(*note));
  sort_by_severity(report.findings);
  return report;
}

}  // namespace

Report explain(const trace::Reader& trace) {
  // What is missing limits what may be concluded, so it must be known first.
  trace.verify();
  const std::vector<Run> attempts = Run::attempts(trace);
  std::optional<Report> worst;
  for (const Run& run : attempts) {
    Report report = explain_attempt(run);
    if (attempts.size() > 1)
      report.summary.insert(
          0, fmt::format("Attempt {} ({} recorded): ", run.attempt(), attempts.size()));
    if (report.verdict == Verdict::failed) return report;
    if (!worst || worst->verdict == Verdict::ok) worst = std::move(report);
  }
  return std::move(*worst);
}

}  // namespace rankscope::analysis
