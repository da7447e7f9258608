// Names the first thing that went wrong in one run, from its trace alone.
#pragma once

#include <functional>
#include <optional>

#include "formats/trace/reader.h"
#include "viewer/model/scope.h"

namespace rankscope::analysis {

// Of several attempts, the first that failed comes first. Lasting costs in time or memory are
// warnings.
Report explain(const trace::Reader& trace, const Scope& scope = {});

// Is told what share of the work is done, from 0 to 1, on the caller's thread. False cancels it.
using Progress = std::function<bool(double share)>;

// Empty if it was cancelled.
std::optional<Report> explain(const trace::Reader& trace, const Progress& progress,
                              const Scope& scope = {});

// Says which of the trace's attempts the report is about.
void name_attempt(Report& report, uint32_t attempt, size_t attempts);

// A quick guess at the root cause, to show while `explain` is still at work.
//
// Examines only the step that the chunk summaries point to, and of a step with more than
// `most_records` only the ranks around the first anomaly. A silent fault may lie earlier or
// elsewhere, so the verdict is `inconclusive` and no finding is `proven`. Empty if the summaries
// point to nothing.
std::optional<Report> first_look(const trace::Reader& trace, uint64_t most_records = 40'000);

}  // namespace rankscope::analysis
