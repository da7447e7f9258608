#pragma once

#include "viewer/check/data.h"
#include "viewer/check/layout.h"

namespace rankscope::check {

struct SmallRun {
  std::string command;      // for a POSIX shell
  std::string differences;  // what it leaves out of the layout; may be empty
};

// The `rankscope train` command for this layout with a small model. Nothing if the layout needs
// more ranks than one machine starts.
std::optional<SmallRun> plan_small_run(const PlannedJob& job, const Layout& layout,
                                       const std::vector<DataSummary>& data);

}  // namespace rankscope::check
