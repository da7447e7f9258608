// The largest magnitude of each tensor over the last few steps, and whether it led to an overflow.
#pragma once

#include <deque>
#include <map>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

struct Peak {
  int64_t step;
  double magnitude;
};
using Trends = std::map<TensorKey, std::deque<Peak>>;

void add_peaks(const StepView& view, Trends& trends);

// For the origin of a NaN or Inf. Returns whether its values were leaving the dtype's range.
bool describe_inputs(const Event& origin, std::vector<const Record*> inputs, const Trends& trends,
                     Clue& clue);

}  // namespace rankscope::analysis
