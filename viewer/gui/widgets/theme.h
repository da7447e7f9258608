// Colours and fonts. The hues are Okabe and Ito's, which stay apart in all common colour blindness.
#pragma once

#include <imgui.h>

#include <array>

#include "viewer/gui/data/state.h"

namespace rankscope::gui {

struct Theme {
  bool dark = true;
  ImU32 background = 0;  // of a pane
  ImU32 raised = 0;      // bars, cards, alternate rows
  ImU32 line = 0;        // borders and grids
  ImU32 text = 0;
  ImU32 faint = 0;   // secondary text
  ImU32 accent = 0;  // the selection, and links
  ImU32 cursor = 0;
  // These four are readable as text on `background`.
  ImU32 error = 0;
  ImU32 warning = 0;
  ImU32 note = 0;
  ImU32 good = 0;
  // Fills.
  ImU32 compute = 0;
  ImU32 transfer = 0;
  ImU32 waiting = 0;
  ImU32 other = 0;
  ImU32 non_finite = 0;
  ImU32 diverged = 0;
  ImU32 dead = 0;
  std::array<ImU32, 8> series{};  // also ImPlot's default colour map; A is 0 and B is 1

  ImFont* bold = nullptr;  // for ImGui::PushFont(font, 0)
  ImFont* mono = nullptr;

  [[nodiscard]] ImU32 of(Health health) const;
  [[nodiscard]] ImU32 of(analysis::Severity severity) const;
  [[nodiscard]] ImU32 of(analysis::Verdict verdict) const;
};

// Colours only, with no call to ImGui.
Theme make_theme(bool dark);

// Sets the styles of ImGui and ImPlot.
void apply_theme(const Theme& theme, float scale);

// Black or white, whichever reads better on `fill`.
ImU32 ink_on(ImU32 fill);
ImU32 with_alpha(ImU32 colour, float alpha);
ImU32 mix(ImU32 from, ImU32 to, float share);

// For heat maps: viridis from 0 to 1.
ImU32 sequential_colour(float value);

// Give every size in these, never in pixels, so that it follows the display's scale.
inline float em(float count = 1) { return count * ImGui::GetFontSize(); }

}  // namespace rankscope::gui
