#pragma once

namespace rankscope::gui {

// Adds the system's regular, bold and monospaced fonts to ImGui's atlas, in that order, each with a
// fallback for Chinese. Where the system has none, ImGui's built-in font stands in.
void load_fonts();

}  // namespace rankscope::gui
