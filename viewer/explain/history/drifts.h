// What builds up over many steps: a growing activation, or a router that collapses.
#pragma once

#include <vector>

#include "viewer/explain/history/origins.h"
#include "viewer/explain/history/routers.h"

namespace rankscope::analysis {

struct Drift {
  Finding finding;
  int64_t since = 0;
  int64_t until = 0;
  // It is worth a warning even if the loss shows nothing.
  bool is_grave = false;
  std::optional<Growth> growth;
  double factor = 1;  // the highest so far

  [[nodiscard]] bool is_collapse() const { return !growth; }
};

class Drifts {
 public:
  // The sizes have measured this step.
  void add_step(const StepView& view, const Sizes& sizes);

  // The earliest that was under way in this step, or null.
  [[nodiscard]] const Drift* under_way_in(int64_t step) const;
  [[nodiscard]] const std::vector<Drift>& all() const { return drifts_; }

 private:
  // The drift of that kind which is going on, or else a new one.
  Drift& continued(int64_t step, bool is_collapse);

  Routers routers_;
  std::vector<Drift> drifts_;
};

}  // namespace rankscope::analysis
