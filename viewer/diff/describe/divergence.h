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

}  // namespace rankscope::analysis
