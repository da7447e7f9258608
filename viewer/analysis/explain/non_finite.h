// Follows NaN and Inf back to the operation that made them from finite inputs.
#pragma once

#include <deque>
#include <map>

#include "viewer/analysis/step_view.h"

namespace rankscope::analysis {

// The largest magnitude of each tensor over the last few steps.
class Trends {
 public:
  struct Point {
    int64_t step;
    double peak;
  };

  void add(const StepView& view);
  [[nodiscard]] std::deque<Point> of(const TensorKey& key) const;

 private:
  std::map<TensorKey, std::deque<Point>> points_;
};

// `trends` holds the steps before this one.
std::vector<Clue> find_non_finite(const StepView& view, const Trends& trends);

}  // namespace rankscope::analysis
