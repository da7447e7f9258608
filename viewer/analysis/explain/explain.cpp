#include "viewer/analysis/explain/explain.h"

#include <fmt/format.h>

#include <atomic>
#include <thread>

#include "viewer/analysis/explain/converted.h"
#include "viewer/analysis/explain/examiner.h"
#include "viewer/analysis/words.h"

namespace rankscope::analysis {
namespace {

// Verifying is about this much of the work.
constexpr double verify_share = 0.05;

// Returns false if it was cancelled.
bool verify(const trace::Reader& trace, const Progress& progress) {
  size_t chunks = 0;
  for (const trace::Process& process : trace.processes()) chunks += process.chunks.size();
  std::atomic<size_t> done = 0;
  std::atomic<bool> wanted = true;
  trace.verify([&, caller = std::this_thread::get_id()] {
    const double share = static_cast<double>(done++) / static_cast<double>(chunks);
    if (std::this_thread::get_id() == caller && !progress(verify_share * share)) wanted = false;
    return wanted.load();
  });
  return wanted;
}

std::optional<Report> explain_attempt(const Run& run, const std::function<bool()>& next_step) {
  if (auto report = explain_converted(run)) return report;
  Examiner examiner(run);
  bool wanted = true;
  const auto go_on = [&] { return wanted = next_step(); };
  Report report{.findings = examiner.examine_steps(run.steps(), go_on),
                .series = examiner.series()};
  if (!wanted) return std::nullopt;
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
  qualify_for_bundle(run, report);
  return report;
}

}  // namespace

Report explain(const trace::Reader& trace) {
  return *explain(trace, [](double /*share*/) { return true; });
}

std::optional<Report> explain(const trace::Reader& trace, const Progress& progress) {
  // What is missing limits what may be concluded, so it must be known first.
  if (!verify(trace, progress)) return std::nullopt;
  const std::vector<Run> attempts = Run::attempts(trace);
  double steps = 0;
  for (const Run& run : attempts) steps += static_cast<double>(run.steps().size() + 1);
  double done = 0;
  const auto next_step = [&] {
    return progress(verify_share + (1 - verify_share) * done++ / steps);
  };
  std::optional<Report> worst;
  for (const Run& run : attempts) {
    std::optional<Report> report = explain_attempt(run.lean(), next_step);
    if (!report) return std::nullopt;
    name_attempt(*report, run, attempts.size());
    if (report->verdict == Verdict::failed) return report;
    if (!worst || worst->verdict == Verdict::ok) worst = std::move(report);
  }
  return worst;
}

}  // namespace rankscope::analysis
