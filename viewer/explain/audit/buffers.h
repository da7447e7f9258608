// Finds a buffer that was finite and no longer is, such as a running variance.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

class FiniteBuffers {
 public:
  std::optional<Clue> add_step(const StepView& view);

 private:
  // Site, name and rank of those that were not finite from the start, as masks and scratch are.
  std::set<std::tuple<std::string, std::string, int64_t>> exempt_;
  std::set<std::pair<std::string, std::string>> seen_;
};

}  // namespace rankscope::analysis
