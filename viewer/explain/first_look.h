// A quick guess at the root cause, to show while `explain` is still at work.
#pragma once

#include <optional>

#include "viewer/findings/report.h"

namespace rankscope::trace {
class Reader;
}

namespace rankscope::analysis {

// Examines only the step that the chunk summaries point to, and of a step with more than
// `most_records` only the ranks around the first sign of trouble. A silent fault may lie earlier or
// elsewhere, so the verdict is `inconclusive` and no finding is `proven`. Empty if the summaries
// point to nothing.
std::optional<Report> first_look(const trace::Reader& trace, uint64_t most_records = 40'000);

}  // namespace rankscope::analysis
