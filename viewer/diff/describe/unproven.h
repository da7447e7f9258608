// Words the differences that keep the verdict from `ok`, although their cause is not known.
#pragma once

#include "viewer/diff/noise/step_judge.h"

namespace rankscope::analysis {

// Only the built-in trainer can follow another run, so `hooked` jobs get other advice.
Finding describe_suspicion(const Suspicion& suspicion, bool hooked);

// For the first step after those that a size limit deleted: runs that had to be identical and are
// not; a divergence whose error is sudden; and runs that are too far apart.
Finding describe_bits_after_gap(const Finding& first, int64_t step);
Finding describe_sudden_after_gap(Finding divergence);
Finding describe_distance_after_gap(const StepAgreement& agreement);

}  // namespace rankscope::analysis
