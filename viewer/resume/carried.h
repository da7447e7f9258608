// Hooks record a weight after each update, and a frozen one once. A resumed run records them all as
// it begins, so the whole run's must be brought forward to that step to be compared.
#pragma once

#include <memory>

#include "viewer/model/step_view.h"

namespace rankscope::resume {

// The step with the latest record of each weight and buffer, as if the run had begun there.
std::unique_ptr<analysis::StepView> with_carried_weights(const analysis::StepView& view);

}  // namespace rankscope::resume
