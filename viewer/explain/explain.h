// Names the first thing that went wrong in one run, from its trace alone.
#pragma once

#include <functional>
#include <optional>

#include "formats/trace/reader.h"
#include "viewer/findings/report.h"

namespace rankscope::analysis {

// Of several attempts, the first that failed is explained.
Report explain(const trace::Reader& trace);

// Is told what share of the work is done, from 0 to 1, on the caller's thread. False cancels it.
using Progress = std::function<bool(double share)>;

// Empty if it was cancelled.
std::optional<Report> explain(const trace::Reader& trace, const Progress& progress);

// Says which of the trace's attempts the report is about.
void name_attempt(Report& report, uint32_t attempt, size_t attempts);

}  // namespace rankscope::analysis
