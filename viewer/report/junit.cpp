#include "viewer/report/junit.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include "viewer/report/markup.h"
#include "viewer/report/text.h"

namespace rankscope::report {

using namespace analysis;

std::string to_junit(const Report& report, std::string_view case_name) {
  std::vector<std::string> lines = absl::StrSplit(to_text(report, {}), '\n');
  for (std::string& line : lines) line = escaped(line);
  const std::string body = absl::StrJoin(lines, "\n");
  const bool error = report.verdict == Verdict::inconclusive;
  const bool failure = !error && report.verdict != Verdict::ok;
  std::string outcome = fmt::format("<system-out>{}</system-out>", body);
  if (error || failure) {
    const Finding* first = report.findings.empty() ? nullptr : &report.findings.front();
    outcome = fmt::format(R"(<{0} type="{1}" message="{2}">{3}</{0}>)", error ? "error" : "failure",
                          failure && first ? name_of(first->kind) : name_of(report.verdict),
                          escaped(first ? first->message : report.summary), body);
  }
  return fmt::format(R"(<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="1" failures="{0:d}" errors="{1:d}">
<testsuite name="rankscope" tests="1" failures="{0:d}" errors="{1:d}" skipped="0" time="0">
<testcase classname="rankscope.diff" name="{2}" time="0">
{3}
</testcase>
</testsuite>
</testsuites>
)",
                     failure, error, escaped(case_name), outcome);
}

}  // namespace rankscope::report
