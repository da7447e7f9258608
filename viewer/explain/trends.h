// The largest magnitude of each tensor over the last few steps.
#pragma once

#include <deque>
#include <map>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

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

}  // namespace rankscope::analysis
