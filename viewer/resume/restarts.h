// Checks each attempt of a job against the one whose checkpoint it loaded.
#pragma once

#include <algorithm>
#include <deque>

#include "viewer/resume/track.h"

namespace rankscope::resume {

class Restarts {
 public:
  explicit Restarts(const std::vector<analysis::Run>& attempts);

  [[nodiscard]] size_t attempts() const { return std::max<size_t>(tracks_.size(), 1); }

  // Steps that the caller loads anyway need not be loaded again.
  void observe(const analysis::StepView& view);

  // The faults of this attempt's start, and a note on where it resumed. Attempts come in order.
  std::vector<analysis::Finding> examine(uint32_t attempt);

 private:
  std::vector<analysis::Finding> examine_next();

  std::deque<Track> tracks_;  // none for a job that was never restarted
  size_t examined_ = 0;
};

}  // namespace rankscope::resume
