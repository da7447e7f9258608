// Checks each attempt of a job against the one whose checkpoint it loaded.
#pragma once

#include <deque>

#include "viewer/resume/track.h"

namespace rankscope::resume {

class Restarts {
 public:
  explicit Restarts(const std::vector<analysis::Run>& attempts);

  [[nodiscard]] size_t attempts() const { return tracks_.size(); }

  // Steps that the caller loads anyway need not be loaded again.
  void observe(const analysis::StepView& view);

  // The faults of this attempt's start, and a note on where it resumed. Attempts come in order.
  std::vector<analysis::Finding> examine(uint32_t attempt);

 private:
  std::vector<analysis::Finding> examine_next();

  std::deque<Track> tracks_;
  size_t examined_ = 0;
};

}  // namespace rankscope::resume
