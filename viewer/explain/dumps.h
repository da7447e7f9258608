// Finds who holds up a job, from a snapshot of its ranks' queues of collectives.
#pragma once

#include "viewer/model/run.h"

namespace rankscope::analysis {

// An error, or a warning that says why the snapshot shows none.
Finding examine_dumps(const Run& run);

}  // namespace rankscope::analysis
