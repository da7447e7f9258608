// Buffers and the random state go into a module without being its inputs. They may rightly differ,
// as caches do, so they only help to explain an output that is wrong.
#pragma once

#include "viewer/diff/measure/step_pair.h"

namespace rankscope::analysis {

// Adds to the finding about `tensor`, if that is an output of a forward pass.
void describe_hidden_inputs(const StepPair& pair, const WholeTensor& tensor, Finding& finding);

}  // namespace rankscope::analysis
