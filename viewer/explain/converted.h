// What can be said of a trace that no recorder wrote.
#pragma once

#include <optional>

#include "viewer/model/run.h"

namespace rankscope::analysis {

// The whole report for another tool's files, which hold no values and show no ending. Nothing for
// a recorded run.
std::optional<Report> explain_converted(const Run& run);

// For a bundle: says what the whole trace showed, and never calls the run healthy.
void qualify_for_bundle(const Run& run, Report& report);

}  // namespace rankscope::analysis
