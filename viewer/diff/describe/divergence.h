// Puts a tensor's divergence into words.
#pragma once

#include "viewer/diff/describe/locate.h"
#include "viewer/diff/noise/step_judge.h"

namespace rankscope::analysis {

// `view` is run b's step.
Clue describe_divergence(const StepView& view, const Comparison& comparison,
                         const Judgement& judgement, const std::vector<Comparison>& later);
Clue describe_misrouting(const StepView& view, const Misrouting& misrouting);

// Adds how well the tensor's inputs agree, which is known only if all of them were compared.
void describe_inputs(const WholeTensor& tensor, const Judgement& judgement, Finding& finding);

// Lowers the confidence if tensors before it could not be compared, or one was suspicious.
void describe_earlier_causes(bool uncompared, const std::optional<Suspicion>& suspicion,
                             Finding& finding);

// The rest keep the verdict from `ok`, although the cause is not known.

// Only the built-in trainer can follow another run, so `hooked` jobs get other advice.
Finding describe_suspicion(const Suspicion& suspicion, bool hooked);

// For the first step after those that a size limit deleted: runs that had to be identical and are
// not; a divergence whose error is sudden; and runs that are too far apart.
Finding describe_bits_after_gap(const Finding& first, int64_t step);
Finding describe_sudden_after_gap(Finding divergence);
Finding describe_distance_after_gap(const StepAgreement& agreement);

}  // namespace rankscope::analysis
