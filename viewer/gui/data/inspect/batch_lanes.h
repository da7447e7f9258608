#pragma once

#include <vector>

#include "viewer/gui/data/inspect/batch.h"
#include "viewer/gui/data/inspect/batch_share.h"

namespace rankscope::inspect {

// From the strip's slots. `starts` holds the first slot of each sequence.
void add_lanes(BatchStrip& strip, const std::vector<BatchShare>& shares,
               const std::vector<size_t>& starts);

}  // namespace rankscope::inspect
