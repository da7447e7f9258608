// What builds up over many steps: a growing activation, or a router that collapses.
#pragma once

#include <vector>

#include "viewer/explain/history/routers.h"
#include "viewer/explain/history/sizes.h"

namespace rankscope::analysis {

struct Drift {
  Finding finding;  // as of the latest step that showed it
  int64_t since = 0;
  int64_t until = 0;
  bool is_collapse = false;
  // It is worth a warning even if the loss shows nothing.
  bool is_grave = false;
};

class Drifts {
 public:
  // The sizes have measured this step.
  void add_step(const StepView& view, const Sizes& sizes);

  // The earliest that was under way in this step, or null.
  [[nodiscard]] const Drift* under_way_in(int64_t step) const;
  [[nodiscard]] const std::vector<Drift>& all() const { return drifts_; }

 private:
  void add(Drift drift);

  Routers routers_;
  std::vector<Drift> drifts_;
};

}  // namespace rankscope::analysis
