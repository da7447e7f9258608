// Splits each rank's time in one step among its operations, collectives and kernels.
#pragma once

#include <vector>

#include "viewer/model/step.h"
#include "viewer/profile/profile.h"

namespace rankscope::profile {

struct Span {
  const analysis::Record* record = nullptr;  // an operation, a collective or a launch
  Times times;
  int64_t waited_for = -1;  // the rank that came last
};

struct RankTiming {
  const analysis::RankStep* rank_step = nullptr;
  Times times;
  double clock_offset = 0;  // seconds
  bool has_device = false;
  std::vector<Span> spans;    // operations and collectives; they do not overlap
  std::vector<Span> kernels;  // a second view of the compute time
};

// The record is a completion that says when the device ran the work.
bool has_device_times(const analysis::Record& record);

// What to add to the device's times, modulo 2^64, to get the host's. The host records a completion
// after the device's end, so the least delay between them is taken. Empty without device times.
std::optional<int64_t> device_to_host(const analysis::RankStep& rank_step);

// Leaves out processes that recorded no scope or collective in the step.
std::vector<RankTiming> time_step(const analysis::Step& step);

}  // namespace rankscope::profile
