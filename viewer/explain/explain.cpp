#include "viewer/explain/explain.h"

#include <fmt/format.h>

#include <atomic>
#include <thread>
#include <utility>

#include "viewer/explain/converted.h"
#include "viewer/explain/examiner.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

// Completes the list of damage with the chunks that no step needed. Returns false if it was
// cancelled.
bool verify(const trace::Reader& trace, const std::function<bool()>& go_on) {
  std::atomic<bool> wanted = true;
  trace.verify([&, caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == caller && !go_on()) wanted = false;
    return wanted.load();
  });
  return wanted;
}

// `go_on` is told how many more steps are under way.
std::optional<Report> explain_attempt(const Run& run, const std::function<bool(int)>& go_on) {
  if (auto report = explain_converted(run)) return report;
  Examiner examiner(run);
  bool wanted = true;
  const auto next_step = [&] { return wanted = go_on(1); };
  Report report{.findings = examiner.examine_steps(run.steps(), next_step),
                .series = examiner.series()};
  if (!wanted || !verify(run.reader(), [&] { return go_on(0); })) return std::nullopt;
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
      lacks.push_back(
          lack_of_evidence("No tensor was recorded, so no value could be checked",
                           "Record at the fingerprint level, with filters that match."));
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
  if (auto note = note_trimming(run)) report.findings.push_back(std::move(*note));
  sort_by_severity(report.findings);
  qualify_for_bundle(run, report);
  return report;
}

}  // namespace

Report explain(const trace::Reader& trace) {
  return *explain(trace, [](double /*share*/) { return true; });
}

std::optional<Report> explain(const trace::Reader& trace, const Progress& progress) {
  const std::vector<Run> attempts = Run::attempts(trace);
  double steps = 1;  // for verifying
  for (const Run& run : attempts) steps += static_cast<double>(run.steps().size() + 1);
  double done = 0;
  const auto go_on = [&](int begun) { return progress(std::exchange(done, done + begun) / steps); };
  std::optional<Report> worst;
  for (const Run& run : attempts) {
    std::optional<Report> report = explain_attempt(run.lean(), go_on);
    if (!report) return std::nullopt;
    name_attempt(*report, run, attempts.size());
    if (report->verdict == Verdict::failed) return report;
    if (!worst || worst->verdict == Verdict::ok) worst = std::move(report);
  }
  return worst;
}

}  // namespace rankscope::analysis
