// Compares two profiler traces, which hold no values.
#pragma once

#include <optional>

#include "viewer/model/run.h"

namespace rankscope::analysis {

// The first operation, kernel or collective in which they differ, with steps paired in order. It is
// only a warning, since other data can lead to other kernels. Nothing for other kinds of trace.
std::optional<Finding> compare_imported(const Run& a, const Run& b);

}  // namespace rankscope::analysis
