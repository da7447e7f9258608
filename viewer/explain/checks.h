// Judges a recorded choice of back end.
#pragma once

#include "formats/trace/trace.pb.h"

namespace rankscope::analysis {

// With the choice left open, the first candidate is the preferred one.
bool fell_back(const trace::Decision& decision);

}  // namespace rankscope::analysis
