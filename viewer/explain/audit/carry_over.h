// What one step must and must not pass on to the next: the optimizer's state, and gradients.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "viewer/model/sketch.h"
#include "viewer/model/step_view.h"
#include "viewer/model/updates.h"

namespace rankscope::analysis {

class CarryOver {
 public:
  std::vector<Clue> add_step(const StepView& view, std::span<const Update> updates);

 private:
  struct Left {
    int64_t step = 0;
    Sketch gradient;
    Sketch first_moment;
  };
  // Steps in a row that showed a fault.
  struct Streak {
    int64_t first = 0;
    int64_t length = 0;

    void add(int64_t step, bool shows) {
      length = shows ? length + 1 : 0;
      if (length == 1) first = step;
    }
  };

  std::map<std::string, Left> left_;  // by weight
  Streak kept_gradients_;
  Streak lost_state_;
};

}  // namespace rankscope::analysis
