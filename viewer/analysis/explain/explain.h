// Names the first thing that went wrong in one run, from its trace alone.
#pragma once

#include "formats/trace/reader.h"
#include "viewer/analysis/report.h"

namespace rankscope::analysis {

// Of several attempts, the first that failed is explained.
Report explain(const trace::Reader& trace);

}  // namespace rankscope::analysis
