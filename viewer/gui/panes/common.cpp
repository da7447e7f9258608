#include "viewer/gui/panes/common.h"

#include <fmt/format.h>

#include <cmath>
#include <cstdio>

#include "viewer/findings/phrases.h"

namespace rankscope::gui {

inspect::Source source_of(const OpenRun& run) { return {run.reader, run.attempt}; }

inspect::Effort effort_of(Job& job, uint64_t bytes) {
  return {.bytes = bytes, .cancelled = &job.cancelled, .progress = &job.progress};
}

const analysis::Finding* newly_selected_finding(const Frame& frame, uint64_t& seen) {
  if (!frame.state.selection.finding || frame.state.revision == seen) return nullptr;
  seen = frame.state.revision;
  return frame.selected_finding();
}

int64_t step_in_view(const Frame& frame) {
  const analysis::Place& place = frame.state.selection.place;
  const int64_t step = place.step.value_or(frame.state.cursor.step);
  const bool outside = !place.step && !place.tensor.empty();
  if (step >= 0 || outside || frame.run().steps.empty()) return step;
  return frame.run().steps.back();
}

std::string moment_of(const inspect::TensorName& tensor, int64_t step) {
  return step < 0 ? "outside the steps"
                  : analysis::describe(analysis::Place{.step = step, .phase = tensor.phase});
}

std::string key_of(const inspect::Query& query) {
  return fmt::format("{} {} {} {} {}", query.step, query.rank.value_or(-1),
                     query.microbatch.value_or(-1), analysis::name_of(query.tensor.phase),
                     query.tensor.title());
}

analysis::Place place_of(const inspect::TensorName& tensor, int64_t step, int64_t microbatch) {
  analysis::Place place{.phase = tensor.phase, .site = tensor.site, .tensor = tensor.name};
  if (step >= 0) place.step = step;
  if (microbatch >= 0) place.microbatch = microbatch;
  return place;
}

void select_example(State& state, const tables::Example& example, const analysis::Ranks& ranks) {
  const std::optional<int64_t> rank = state.selection.rank;
  const bool stays = rank && *rank != example.rank && analysis::has_rank(ranks, *rank);
  state.select({stays ? rank : example.rank, example.place, stays ? 0 : example.record});
}

void draw_capture_advice(Frame& frame, std::string_view name, const std::string& flags,
                         bool wrapped) {
  frame.probe.show(name, flags);
  if (button(frame, fmt::format("{}.copy", name), "Copy flags")) {
    ImGui::SetClipboardText(flags.c_str());
  }
  ImGui::SameLine();
  const std::string advice = "To capture the values, record again with " + flags;
  wrapped ? paragraph(advice) : fitted(advice, frame.theme.faint);
}

bool zoom_area(Frame& frame, std::string_view name, ImVec2 size, ZoomAxis across,
               const ZoomAxis* down) {
  size = {std::max(size.x, 1.0F), std::max(size.y, 1.0F)};
  const bool released = ImGui::InvisibleButton(std::string(name).c_str(), size);
  frame.probe.item(name);
  const ImGuiIO& io = ImGui::GetIO();
  const ImVec2 corner = ImGui::GetItemRectMin();
  const bool hovered = ImGui::IsItemHovered();
  if (hovered) ImGui::SetItemKeyOwner(ImGuiKey_MouseWheelY);
  const bool dragged = ImGui::IsItemActive() && ImGui::IsMouseDragging(ImGuiMouseButton_Left);
  const auto steer = [&](const ZoomAxis& axis, bool zooms, float anchor, float moved) {
    inspect::Window& window = axis.window;
    if (hovered && zooms && io.MouseWheel != 0) {
      window = window.zoomed(std::pow(1.4, io.MouseWheel), anchor, axis.size);
    }
    if (dragged) window = window.moved(-moved * window.within(axis.size).length(), axis.size);
    // A view of everything stays one when the next tensor has another size.
    if ((hovered && ImGui::IsMouseDoubleClicked(ImGuiMouseButton_Left)) ||
        window.length() >= static_cast<double>(axis.size)) {
      window = {};
    }
  };
  steer(across, !io.KeyCtrl, (io.MousePos.x - corner.x) / size.x, io.MouseDelta.x / size.x);
  if (down != nullptr) {
    steer(*down, !io.KeyShift, (io.MousePos.y - corner.y) / size.y, io.MouseDelta.y / size.y);
  }
  return released && was_clicked();
}

size_t Mapping::stride(float room) const {
  size_t cells = 1;
  while (static_cast<float>(cells) * cell_size() < room && cells < size_t{1} << 40) cells *= 2;
  return cells;
}

int format_step(double value, char* text, int size, void* /*unused*/) {
  *text = '\0';
  const bool is_step = value == std::trunc(value) && value >= 0;
  return is_step ? std::snprintf(text, size, "%.0f", std::abs(value)) : 0;
}

void legend_entry(const Frame& frame, ImU32 colour, std::string_view text) {
  same_line_if_fits(em(1.6F) + text_size(text).x);
  ImGui::Dummy({em(1.2F), em()});
  ImGui::SameLine(0, em(0.3F));
  label(text, frame.theme.faint);
  const ImVec2 at = ImGui::GetItemRectMin();
  ImGui::GetWindowDrawList()->AddRectFilled({at.x - em(1), at.y + em(0.17F)},
                                            {at.x - em(0.3F), at.y + em(0.87F)}, colour, em(0.1F));
}

}  // namespace rankscope::gui
