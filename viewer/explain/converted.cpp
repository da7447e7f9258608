#include "viewer/explain/converted.h"

#include <fmt/format.h>

#include "formats/trace/origin.h"
#include "viewer/explain/standstill.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {

std::optional<Report> explain_converted(const Run& run) {
  const std::string_view origin = trace::origin_of(run.header());
  if (origin.empty()) return std::nullopt;
  const std::string ranks = counted(std::ssize(run.ranks()), "rank");
  run.reader().verify();
  Report report{.findings = find_gaps(run)};
  if (origin == trace::flight_recorder_origin) {
    for (Finding& gap : report.findings) gap.advice = "Put every rank's dump in one folder.";
    report.findings.insert(report.findings.begin(), examine_standstill(run));
    if (has_error(report.findings)) report.verdict = Verdict::failed;
    report.summary = fmt::format("The Flight Recorder dumps of {} {}.", ranks,
                                 has_error(report.findings) ? "show a job that cannot go on"
                                                            : "do not show what went wrong");
  } else {
    report.summary = fmt::format("The profiler trace of {} shows times, and no failure.", ranks);
    report.findings.insert(
        report.findings.begin(),
        lack_of_evidence(
            "A profiler trace holds no values, and does not show how the run ended",
            "`rankscope profile` shows where its time goes. To check values, run the job "
            "under `rankscope record`."));
  }
  qualify_for_bundle(run, report);
  return report;
}

void qualify_for_bundle(const Run& run, Report& report) {
  const std::string_view verdict = trace::library_text(run.header(), trace::bundle_key);
  if (verdict.empty()) return;
  const bool failed = report.verdict == Verdict::failed;
  if (report.verdict == Verdict::ok) {
    report.verdict = Verdict::inconclusive;
    report.summary = "No error shows in this bundle, but it is without the run's values.";
  }
  report.findings.push_back(
      {.kind = Kind::damaged_trace,
       .severity = failed ? Severity::note : Severity::warning,
       .message = fmt::format("This is a bundle. Of the whole trace, explain said: {}", verdict),
       .details = {"Magnitudes are rounded to powers of two, and checks that need values are not "
                   "repeated."}});
  sort_by_severity(report.findings);
}

}  // namespace rankscope::analysis
