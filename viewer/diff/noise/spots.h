// Finds a few wrong tokens among so many that the tensor as a whole stays within the noise.
#pragma once

#include <optional>

#include "viewer/diff/measure/comparison.h"
#include "viewer/findings/report.h"

namespace rankscope::analysis {

// The error, in typical projections, beyond which a token stands out of its tensor. `errors` are
// the tensor's `token_errors`, and not empty.
double outstanding_error(const Comparison& comparison, const std::map<int64_t, double>& errors);

// Follows one step's tensors in the order of the dataflow. Healthy trained models also have tokens
// that are far off, but those grow from layer to layer, whereas a bug sets in at once.
class Spots {
 public:
  // A doubt, if this tensor's worst token is far beyond all before it.
  std::optional<Finding> see(const Comparison& comparison, const Place& place);

 private:
  double worst_ = 0;
};

}  // namespace rankscope::analysis
