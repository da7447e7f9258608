// Turns records into spans.
#pragma once

#include "viewer/gui/data/timeline/outline.h"

namespace rankscope::timeline {

// Ordered but not finished: on the rank's wall clock, and with no waits yet.
Slice decode_slice(const Outline& outline, Labels& labels, size_t page, int64_t rank);

}  // namespace rankscope::timeline
