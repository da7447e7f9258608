// How a run ended: who died of what, and who was waiting for whom.
#pragma once

#include <optional>

#include "viewer/model/run.h"

namespace rankscope::analysis {

struct Ending {
  // The crash, exception or hang that ended the run, if one did.
  std::optional<Finding> failure;
  // Why a run without a failure still cannot be called healthy.
  std::optional<Finding> gap;
  // Ranks that did not get to a normal end.
  Ranks stopped;
  bool interrupted = false;
};

Ending examine_ending(const Run& run);

// Who holds up a job, from a snapshot of its ranks' queues of collectives. An error, or a warning
// that says why the snapshot shows none.
Finding examine_dumps(const Run& run);

}  // namespace rankscope::analysis
