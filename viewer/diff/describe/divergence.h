// Puts a tensor's divergence into words.
#pragma once

#include "viewer/diff/describe/locate.h"
#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// `view` is run b's step.
Clue describe_divergence(const StepView& view, const Comparison& comparison,
                         const Judgement& judgement, const std::vector<Comparison>& later);

// Adds how well the tensor's inputs agree, which is known only if all of them were compared.
void describe_inputs(const WholeTensor& tensor, const Judgement& judgement, Finding& finding);

}  // namespace rankscope::analysis
