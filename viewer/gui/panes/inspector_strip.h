// Draws a microbatch's lanes over one axis of tokens.
#pragma once

#include "viewer/gui/data/inspect/batch.h"
#include "viewer/gui/panes/inspector_common.h"

namespace rankscope::gui {

// Returns the rank of the span that was clicked.
std::optional<int64_t> draw_strip(Frame& frame, const inspect::BatchStrip& strip,
                                  inspect::Window& window);

}  // namespace rankscope::gui
