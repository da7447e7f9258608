// Each tensor's error along the model, against what rounding explains.
#pragma once

#include "viewer/gui/data/inspect/errors.h"
#include "viewer/gui/panes/common.h"

namespace rankscope::gui {

// "error 0.5, where rounding explains up to 2e-06".
std::string describe(const inspect::TensorError& tensor);

// Returns the tensor that was clicked.
std::optional<size_t> draw_error_plot(Frame& frame, const inspect::StepErrors& errors,
                                      size_t selected, inspect::Window& window);

}  // namespace rankscope::gui
