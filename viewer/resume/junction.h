// Finds the step of one run at which another begins.
#pragma once

#include "viewer/resume/track.h"

namespace rankscope::resume {

struct Junction {
  enum class Evidence : uint8_t { step_number, update_number, weights };

  // Of the whole run: the resumed run's first step is this one. It may be the one after its last.
  int64_t step = 0;
  Evidence evidence = Evidence::step_number;

  // "the job's own step numbers".
  [[nodiscard]] const char* basis() const;
};

// Where the resumed job states its first step, and that is later than the whole run's.
std::optional<Junction> find_stated_junction(const Track& whole, const Track& resumed);

// For a job that counts from 0 again. Nothing if both begin alike, which their first steps show;
// otherwise it loads a number of steps that grows with the logarithm of the run's length.
std::optional<Junction> find_junction(Track& whole, Track& resumed);

}  // namespace rankscope::resume
