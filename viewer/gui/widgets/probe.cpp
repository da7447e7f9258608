#include "viewer/gui/widgets/probe.h"

#include <algorithm>

namespace rankscope::gui {

void Probe::show(std::string_view name, std::string_view text) {
  if (enabled) shown[std::string(name)] = text;
}

void Probe::item(std::string_view name) {
  if (enabled) area(name, ImGui::GetItemRectMin(), ImGui::GetItemRectMax());
}

void Probe::area(std::string_view name, ImVec2 min, ImVec2 max) {
  if (!enabled) return;
  const ImVec2 low = ImGui::GetWindowDrawList()->GetClipRectMin();
  const ImVec2 high = ImGui::GetWindowDrawList()->GetClipRectMax();
  const ImVec4 seen{std::max(min.x, low.x), std::max(min.y, low.y), std::min(max.x, high.x),
                    std::min(max.y, high.y)};
  if (seen.x < seen.z && seen.y < seen.w) targets[std::string(name)] = seen;
}

}  // namespace rankscope::gui
