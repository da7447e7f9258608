// Draws a microbatch's lanes over one axis of tokens.
#include <fmt/format.h>

#include <cmath>

#include "viewer/gui/panes/inspector_views.h"

namespace rankscope::gui {
namespace {

using inspect::Ink;
using inspect::Span;

ImU32 fill_of(const Theme& theme, const Span& span) {
  // Without the oranges, which mean a fault.
  const ImU32 alike[] = {theme.compute, theme.series[3], theme.series[0], theme.series[4]};
  switch (span.ink) {
    case Ink::series:
      return alike[span.series % std::ssize(alike)];
    case Ink::counted:
      return theme.transfer;
    case Ink::wrong:
      return theme.non_finite;
    case Ink::padding:
      return theme.raised;
    default:
      return theme.other;
  }
}

void draw_hatching(ImVec2 min, ImVec2 max, ImU32 colour) {
  ImDrawList& list = *ImGui::GetWindowDrawList();
  list.PushClipRect(min, max, true);
  const float height = max.y - min.y;
  const auto lines = static_cast<int>((max.x - min.x + height) / em(0.45F));
  for (int i = 0; i <= lines; ++i) {
    const float x = min.x + static_cast<float>(i) * em(0.45F);
    list.AddLine({x - height, max.y}, {x, min.y}, colour);
  }
  list.PopClipRect();
}

void draw_lane(const Theme& theme, const inspect::Lane& lane, const Mapping& across, float top,
               float bottom) {
  ImDrawList& list = *ImGui::GetWindowDrawList();
  const float end = across.start + across.length;
  list.AddRect({across.start, top}, {end, bottom}, theme.line);
  const auto first =
      std::ranges::upper_bound(lane.spans, across.cell(across.start), {}, &Span::end);
  for (const bool faults : {false, true}) {
    float drawn_to = across.start - 1;
    for (auto span = first; span != lane.spans.end() && across.pixel(span->begin) < end; ++span) {
      if ((span->ink == Ink::wrong) != faults) continue;
      const float left = std::round(std::max(across.pixel(span->begin), across.start));
      float right = std::round(std::min(across.pixel(span->end), end));
      if (right <= drawn_to && left < drawn_to) continue;
      drawn_to = right = std::max(right, left + (faults ? em(0.2F) : 1));
      const ImU32 fill = fill_of(theme, *span);
      const float gap = right - left > em(0.3F) ? 1 : 0;
      list.AddRectFilled({left, top}, {right - gap, bottom}, fill);
      if (span->ink == Ink::padding && gap > 0) {
        draw_hatching({left, top}, {right - gap, bottom}, theme.line);
      }
      if (const float width = right - left > em() ? text_size(span->text).x : end;
          width + em(0.3F) < right - left) {
        draw_text({(left + right - width) / 2, (top + bottom - em()) / 2},
                  span->ink == Ink::padding ? theme.faint : ink_on(fill), span->text);
      }
    }
  }
}

const Span* span_at(const inspect::Lane& lane, size_t slot) {
  const auto span = std::ranges::upper_bound(lane.spans, slot, {}, &Span::end);
  return span != lane.spans.end() && span->begin <= slot ? &*span : nullptr;
}

}  // namespace

std::optional<int64_t> draw_strip(Frame& frame, const inspect::BatchStrip& strip,
                                  inspect::Window& window) {
  const Theme& theme = frame.theme;
  const ImVec2 at = ImGui::GetCursorScreenPos();
  const ImVec2 room = ImGui::GetContentRegionAvail();
  const auto lanes = static_cast<float>(strip.lanes.size());
  const float pitch = std::floor(std::clamp((room.y - em(1.3F)) / lanes, em(2.3F), em(4)));
  const bool clicked = zoom_area(frame, "inspector.batch", {room.x, pitch * lanes + em(1.2F)},
                                 {window, strip.slots.size()});
  const Mapping across{window.within(strip.slots.size()), at.x, room.x};
  const ImVec2 mouse = ImGui::GetMousePos();
  const size_t slot = across.cell(mouse.x);
  const Span* hovered = nullptr;
  float top = at.y;
  for (const inspect::Lane& lane : strip.lanes) {
    const bool wrong = std::ranges::find(lane.spans, Ink::wrong, &Span::ink) != lane.spans.end();
    const float indent = text_size(lane.name).x + em(0.6F);
    draw_fitted({at.x, top}, room.x, theme.text, lane.name);
    draw_fitted({at.x + indent, top}, room.x - indent, wrong ? theme.error : theme.faint,
                lane.summary);
    const float bottom = top + pitch - std::round(em(0.1F));
    draw_lane(theme, lane, across, std::round(top + em(1.1F)), bottom);
    frame.probe.show("inspector.batch." + lane.name, lane.summary);
    frame.probe.area("inspector.batch." + lane.name, {at.x, top + em(1.1F)},
                     {at.x + room.x, bottom});
    if (mouse.y >= top && mouse.y < top + pitch) hovered = span_at(lane, slot);
    top += pitch;
  }
  const size_t stride = across.stride(em(4.5F));
  const size_t first = static_cast<size_t>(std::ceil(across.window.begin));
  for (size_t tick = (first + stride - 1) / stride * stride;
       across.pixel(tick) < at.x + room.x - em(3); tick += stride) {
    const float x = across.pixel(tick);
    ImGui::GetWindowDrawList()->AddLine({x, top}, {x, top + em(0.5F)}, theme.faint);
    draw_text({x + em(0.2F), top + em(0.1F)}, theme.faint, fmt::to_string(tick));
  }
  if (!ImGui::IsItemHovered()) return std::nullopt;
  ImGui::GetWindowDrawList()->AddLine({mouse.x, at.y + em(1.1F)}, {mouse.x, top},
                                      with_alpha(theme.cursor, 0.6F));
  const std::string text =
      strip.slots[slot].describe() + (hovered != nullptr ? "\n" + hovered->text : "");
  tooltip(text);
  frame.probe.show("inspector.batch.hover", text);
  if (!clicked) return std::nullopt;
  return hovered != nullptr && hovered->rank ? *hovered->rank : strip.slots[slot].rank;
}

}  // namespace rankscope::gui
