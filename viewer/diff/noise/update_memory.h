// What the comparison of optimizers keeps from one step for the next.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>

#include "viewer/model/sketch.h"

namespace rankscope::analysis {

struct WeightMemory {
  // How many more updates b's state had seen than a's.
  std::optional<double> extra_updates;
  // The distance between the runs, by the kind of state.
  std::map<std::string, double, std::less<>> state_errors;
  // The most precise copy in a and in b, if one run's is coarser.
  std::array<std::optional<Sketch>, 2> values;
};

struct UpdateMemory {
  std::optional<int64_t> step;
  // By full name, of all weights that both runs have recorded.
  std::map<std::string, WeightMemory> weights;
};

}  // namespace rankscope::analysis
