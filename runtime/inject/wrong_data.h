#pragma once

#include "runtime/data/loader.h"
#include "runtime/inject/faults.h"

namespace rankscope::runtime {

struct DataSources {
  DataLoader& own;
  // What this rank would read at DP rank 0. Needed by the fault same-data only.
  DataLoader* first_replica = nullptr;
  int64_t samples_after_first_replica = 0;
};

// The microbatch as a loader with the planted faults would deliver it; without any, as it is.
Microbatch load_microbatch(const Faults& faults, const DataSources& sources, int64_t step,
                           int64_t index);

}  // namespace rankscope::runtime
