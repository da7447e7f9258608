#include "viewer/gui/app/workspace.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

float gap() { return std::round(em(0.3F)); }

// The handle in the gap between two parts of a box. Returns the first part's length.
float split(Frame& frame, const char* name, ImVec2 at, ImVec2 box, bool side_by_side,
            float& share) {
  const float whole = (side_by_side ? box.x : box.y) - gap();
  const float first = std::floor(whole * share);
  ImGui::SetCursorScreenPos(side_by_side ? ImVec2{at.x + first, at.y} : ImVec2{at.x, at.y + first});
  ImGui::InvisibleButton(name, side_by_side ? ImVec2{gap(), box.y} : ImVec2{box.x, gap()});
  frame.probe.item(name);
  if (ImGui::IsItemHovered() || ImGui::IsItemActive()) {
    ImGui::SetMouseCursor(side_by_side ? ImGuiMouseCursor_ResizeEW : ImGuiMouseCursor_ResizeNS);
    ImGui::GetWindowDrawList()->AddRectFilled(ImGui::GetItemRectMin(), ImGui::GetItemRectMax(),
                                              with_alpha(frame.theme.accent, 0.6F));
  }
  if (ImGui::IsItemActive() && ImGui::IsMouseDragging(ImGuiMouseButton_Left, 1)) {
    const ImVec2 mouse = ImGui::GetMousePos();
    const float pointed = (side_by_side ? mouse.x - at.x : mouse.y - at.y) - gap() / 2;
    share = std::clamp(pointed / whole, least_split, 1 - least_split);
  }
  return first;
}

bool tab_button(Frame& frame, const TabInfo& info) {
  const bool chosen = frame.state.tab == info.tab;
  ImGui::PushStyleColor(ImGuiCol_Button, 0);
  ImGui::PushStyleColor(ImGuiCol_Text, chosen ? frame.theme.text : frame.theme.faint);
  const bool clicked = button(frame, fmt::format("tab.{}", name_of(info.tab)), info.title);
  ImGui::PopStyleColor(2);
  const ImVec2 max = ImGui::GetItemRectMax();
  if (chosen) {
    ImGui::GetWindowDrawList()->AddRectFilled({ImGui::GetItemRectMin().x, max.y},
                                              {max.x, max.y + em(0.15F)}, frame.theme.accent);
  }
  return clicked;
}

std::string_view area_name(Area area) {
  constexpr std::array names{"findings", "ranks", "timeline", "tabs", "replay"};
  return names.at(static_cast<size_t>(area));
}

}  // namespace

Workspace::Workspace() {
  for (size_t i = 0; i < tabs_.size(); ++i) tabs_[i] = all_tabs[i].make();
}

Pane& Workspace::pane_of(Area area, Tab tab) {
  const std::array panes{&findings_, &ranks_, &timeline_, &tabs_.at(static_cast<size_t>(tab)),
                         &replay_};
  return **panes.at(static_cast<size_t>(area));
}

void Workspace::toggle_maximised() {
  maximised_ = maximised_ || active_ == Area::replay ? std::nullopt : std::optional(active_);
}

ShortcutGroups Workspace::shortcuts() const {
  ShortcutGroups all{{"Timeline", timeline_->shortcuts()}};
  for (size_t i = 0; i < tabs_.size(); ++i)
    all.emplace_back(all_tabs[i].title, tabs_[i]->shortcuts());
  std::erase_if(all, [](const auto& each) { return each.second.empty(); });
  return all;
}

std::optional<std::string> Workspace::draw(Frame& frame, Settings& settings) {
  const bool compares = frame.session->compares();
  for (Pane* pane : {replay_.get(), timeline_.get(), findings_.get(), ranks_.get()})
    pane->update(frame);
  for (size_t i = 0; i < tabs_.size(); ++i) {
    if (compares || all_tabs[i].tab != Tab::diff) tabs_[i]->update(frame);
  }
  if (frame.state.tab == Tab::diff && !compares) frame.state.tab = Tab::inspector;

  const ImVec2 at = ImGui::GetCursorScreenPos();
  const ImVec2 room = ImGui::GetContentRegionAvail();
  const float bar =
      ImGui::GetFrameHeightWithSpacing() + em() + 2 * ImGui::GetStyle().WindowPadding.y;
  const ImVec2 box{std::max(room.x, em(8)), std::max(room.y - bar - gap(), em(8))};
  if (maximised_) {
    draw_area(frame, *maximised_, at, box);
  } else {
    const float left = split(frame, "split.left", at, box, true, settings.left_split);
    const ImVec2 right_at{at.x + left + gap(), at.y};
    const float right = box.x - left - gap();
    const float findings =
        split(frame, "split.findings", at, {left, box.y}, false, settings.findings_split);
    const float timeline =
        split(frame, "split.timeline", right_at, {right, box.y}, false, settings.timeline_split);
    draw_area(frame, Area::findings, at, {left, findings});
    draw_area(frame, Area::ranks, {at.x, at.y + findings + gap()},
              {left, box.y - findings - gap()});
    draw_area(frame, Area::timeline, right_at, {right, timeline});
    draw_area(frame, Area::tabs, {right_at.x, at.y + timeline + gap()},
              {right, box.y - timeline - gap()});
  }
  draw_area(frame, Area::replay, {at.x, at.y + box.y + gap()}, {box.x, bar});
  if (const auto area = std::exchange(copy_, {}))
    return pane_of(*area, frame.state.tab).as_text(frame);
  return std::nullopt;
}

void Workspace::draw_area(Frame& frame, Area area, ImVec2 at, ImVec2 size) {
  const std::string name = fmt::format("pane.{}", area_name(area));
  ImGui::SetCursorScreenPos(at);
  ImGui::PushStyleColor(ImGuiCol_ChildBg, frame.theme.background);
  ImGui::BeginChild(
      name.c_str(), size, ImGuiChildFlags_AlwaysUseWindowPadding,
      area == Area::replay ? ImGuiWindowFlags_NoScrollbar | ImGuiWindowFlags_NoScrollWithMouse : 0);
  ImGui::PopStyleColor();
  if (ImGui::IsWindowHovered(ImGuiHoveredFlags_ChildWindows)) active_ = area;
  if (area == Area::tabs) {
    draw_tabs(frame);
  } else {
    pane_of(area, {}).draw(frame);
  }
  ImGui::EndChild();
  frame.probe.item(name);
}

void Workspace::draw_tabs(Frame& frame) {
  const float right = ImGui::GetCursorPosX() + ImGui::GetContentRegionAvail().x;
  for (const TabInfo& info : all_tabs) {
    if (info.tab == Tab::diff && !frame.session->compares()) continue;
    if (info.tab != all_tabs.front().tab) same_line_if_fits(button_width(info.title));
    if (tab_button(frame, info)) frame.state.tab = info.tab;
  }
  const char* resize = maximised_ ? "Restore" : "Maximise";
  const float tools = button_width("Copy") + button_width(resize);
  if (ImGui::GetItemRectMax().x - ImGui::GetWindowPos().x + em() < right - tools) {
    ImGui::PushStyleColor(ImGuiCol_Button, 0);
    ImGui::PushStyleColor(ImGuiCol_Text, frame.theme.faint);
    ImGui::SameLine(right - tools);
    if (button(frame, "tab.copy", "Copy")) copy_ = Area::tabs;
    hint("Copy as text. Ctrl+C copies the pane under the mouse.");
    ImGui::SameLine(0, 0);
    if (button(frame, "tab.maximise", resize)) toggle_maximised();
    hint("F maximises the pane under the mouse.");
    ImGui::PopStyleColor(2);
  }
  ImGui::SetCursorPosY(ImGui::GetCursorPosY() - ImGui::GetStyle().ItemSpacing.y + em(0.15F));
  ImGui::Separator();
  const Tab tab = frame.state.tab;
  ImGui::BeginChild(std::string(name_of(tab)).c_str());
  pane_of(Area::tabs, tab).draw(frame);
  ImGui::EndChild();
}

}  // namespace rankscope::gui
