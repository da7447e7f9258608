// What a frame shows and where it can be clicked, for tests that drive the real window.
#pragma once

#include <imgui.h>

#include <map>
#include <string>
#include <string_view>

namespace rankscope::gui {

// Names are dotted, and start with the pane's: "findings.row.0". While it is off, calls are free.
struct Probe {
  bool enabled = false;
  std::map<std::string, std::string> shown;  // emptied before each frame
  std::map<std::string, ImVec4> targets;     // left, top, right, bottom

  void show(std::string_view name, std::string_view text);
  // The visible part of the last ImGui item. Nothing, if it is scrolled out of view.
  void item(std::string_view name);
  // The same for a rectangle in screen coordinates.
  void area(std::string_view name, ImVec2 min, ImVec2 max);
};

}  // namespace rankscope::gui
