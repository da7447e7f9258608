// The parts that all HTML reports share. Arguments named `html` are markup; the rest is escaped.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "viewer/report/html.h"

namespace rankscope::report {

// The whole document: the verdict and the findings, then `html`.
std::string page(const analysis::Report& report, const Subject& subject, std::string_view html);

// Empty if `html` is.
std::string section(std::string_view title, std::string_view html);
std::string folded(std::string_view title, std::string_view html);
std::string plots(std::string_view html);

std::string table(const std::vector<std::string_view>& headings, std::string_view rows_html);
std::string row(std::string_view name, const std::vector<std::string>& cells_html);

// The step of the first finding, if that is an error.
std::optional<int64_t> step_of_cause(const analysis::Report& report);

}  // namespace rankscope::report
