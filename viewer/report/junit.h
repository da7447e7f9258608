// Draws a comparison as one JUnit test case, for CI systems.
#pragma once

#include <string>
#include <string_view>

#include "viewer/findings/report.h"

namespace rankscope::report {

// A divergence is a failure. Too little evidence is an error, since CI shows a skip as a success.
std::string to_junit(const analysis::Report& report, std::string_view case_name);

}  // namespace rankscope::report
