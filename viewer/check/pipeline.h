#pragma once

#include "viewer/check/job.h"

namespace rankscope::check {

// Checks how layers are shared out over stages, and the schedule. Returns the number of virtual
// stages on each rank, or 1 if it is unknown.
int64_t check_pipeline(const PlannedJob& job, std::optional<int64_t> microbatches,
                       Findings& findings);

}  // namespace rankscope::check
