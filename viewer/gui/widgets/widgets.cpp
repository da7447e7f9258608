#include "viewer/gui/widgets/widgets.h"

#include <fmt/format.h>
#include <imgui_internal.h>
#include <imgui_stdlib.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace rankscope::gui {
namespace {

// No screen shows more, and laying out a megabyte would stall every frame.
constexpr size_t most_bytes = 4096;

// ImGui takes a text as two pointers.
const char* start_of(std::string_view text) { return text.data(); }

const char* end_of(std::string_view text) {
  return text.data() + std::min(text.size(), most_bytes);
}

ImU32 or_text(ImU32 colour) { return colour != 0 ? colour : ImGui::GetColorU32(ImGuiCol_Text); }

float width_of(std::string_view text) {
  return text.empty() ? 0 : ImGui::CalcTextSize(start_of(text), end_of(text)).x;
}

// Takes the first line off `rest`. ImGui's own wrapping would break 1.05 and layers.3 at the dot.
std::string_view take_line(std::string_view& rest, float wrap) {
  std::string_view line = rest.substr(0, rest.find('\n'));
  const char* cut = nullptr;
  if (!line.empty())
    ImGui::GetFont()->CalcTextSizeA(em(), std::max(wrap, em(2)), 0, start_of(line), end_of(line),
                                    &cut);
  size_t gap = 1;
  if (const size_t fits = line.empty() ? 0 : cut - line.data(); fits < line.size()) {
    const size_t space = line.rfind(' ', fits);
    const bool at_space = space != std::string_view::npos && space > 0;
    line = line.substr(0, at_space ? space : std::max<size_t>(fits, 1));
    gap = at_space ? 1 : 0;
  }
  rest.remove_prefix(std::min(rest.size(), line.size() + gap));
  return line;
}

float line_pitch() { return std::round(em(1.07F)); }

// Returns where text starts on this line: an empty label finds its baseline.
ImVec2 begin_text_group() {
  ImGui::BeginGroup();
  label("");
  return ImGui::GetItemRectMin();
}

void wrapped(std::string_view text, ImU32 colour, float wrap) {
  const ImVec2 at = begin_text_group();
  ImGui::SetCursorScreenPos(at);
  ImGui::Dummy(text_size(text, wrap));
  if (ImGui::IsItemVisible()) draw_text(at, colour, text, wrap);
  ImGui::EndGroup();
}

// The modifiers that were held when the key went down. A slow frame may also see them released.
ImGuiKeyChord modifiers_at(ImGuiKey key) {
  ImGuiKeyChord held = ImGui::GetIO().KeyMods;
  const auto& events = ImGui::GetCurrentContext()->InputEventsTrail;
  for (int i = events.size() - 1; i >= 0; --i) {
    if (events[i].Type != ImGuiInputEventType_Key) continue;
    if (events[i].Key.Key == key) return held;
    held ^= events[i].Key.Key & ImGuiMod_Mask_;
  }
  return ImGui::GetIO().KeyMods;
}

}  // namespace

ImVec2 text_size(std::string_view text, float wrap) {
  if (text.empty()) return {0, em()};
  if (wrap <= 0) return ImGui::CalcTextSize(start_of(text), end_of(text));
  ImVec2 size{0, em() - line_pitch()};
  for (text = text.substr(0, most_bytes); !text.empty(); size.y += line_pitch())
    size.x = std::max(size.x, width_of(take_line(text, wrap)));
  return size;
}

void draw_text(ImVec2 at, ImU32 colour, std::string_view text, float wrap) {
  for (text = text.substr(0, most_bytes); !text.empty(); at.y += line_pitch()) {
    const std::string_view line = wrap > 0 ? take_line(text, wrap) : std::exchange(text, {});
    ImGui::GetWindowDrawList()->AddText({std::floor(at.x), std::floor(at.y)}, or_text(colour),
                                        start_of(line), end_of(line));
  }
}

void label(std::string_view text, ImU32 colour) {
  if (text.empty()) text = "";
  ImGui::PushStyleColor(ImGuiCol_Text, or_text(colour));
  ImGui::TextUnformatted(start_of(text), end_of(text));
  ImGui::PopStyleColor();
}

void paragraph(std::string_view text, ImU32 colour) {
  wrapped(text, colour, std::max(ImGui::GetContentRegionAvail().x - em(0.3F), em()));
}

void heading(const Theme& theme, std::string_view text) {
  ImGui::PushFont(theme.bold, 0);
  fitted(text);
  ImGui::PopFont();
}

void draw_fitted(ImVec2 at, float width, ImU32 colour, std::string_view text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  if (line.size() == text.size() && text_size(text).x <= width + 0.5F) {
    draw_text(at, colour, text);
    return;
  }
  const float room = width - text_size("…").x;
  if (room <= 0 || line.empty()) return;
  const char* cut = nullptr;
  const float used =
      ImGui::GetFont()->CalcTextSizeA(em(), room, 0, start_of(line), end_of(line), &cut).x;
  draw_text(at, colour, line.substr(0, cut - line.data()));
  draw_text({at.x + used, at.y}, colour, "…");
}

void draw_abridged(ImVec2 at, float width, ImU32 colour, std::string_view name) {
  if (width_of(name) <= width + 0.5F || name.size() > most_bytes)
    return draw_fitted(at, width, colour, name);
  size_t tail = name.size();
  for (size_t next = tail - 1; next > 0 && width_of(name.substr(next)) <= width * 0.45F; --next) {
    const bool inside_letter = (name[next] & 0xc0) == 0x80;
    if (!inside_letter) tail = next;
  }
  const float head = width - width_of(name.substr(tail));
  draw_fitted(at, head, colour, name.substr(0, tail));
  draw_text({at.x + head, at.y}, colour, name.substr(tail));
}

void fitted(std::string_view text, ImU32 colour, float width) {
  if (width <= 0) width = std::max(ImGui::GetContentRegionAvail().x, 1.0F);
  const ImVec2 size = text_size(text);
  if (size.x <= width + 0.5F && text.find('\n') == std::string_view::npos) {
    label(text, colour);
    return;
  }
  draw_fitted(begin_text_group(), width, colour, text);
  ImGui::SameLine(0, 0);
  ImGui::Dummy({width, em()});
  ImGui::EndGroup();
  hint(text);
}

void badge(std::string_view text, ImU32 fill) {
  const ImVec2 at = begin_text_group();
  const float width = text_size(text).x + em(0.8F);
  ImGui::GetWindowDrawList()->AddRectFilled({at.x, at.y - em(0.08F)},
                                            {at.x + width, at.y + em(1.1F)}, fill, em(0.25F));
  draw_text({at.x + em(0.4F), at.y}, ink_on(fill), text);
  ImGui::SameLine(0, 0);
  ImGui::Dummy({width, em()});
  ImGui::EndGroup();
}

void same_line_if_fits(float width) {
  ImGui::SameLine();
  if (ImGui::GetContentRegionAvail().x < width) ImGui::NewLine();
}

void hint(std::string_view text) {
  if (ImGui::IsItemHovered(ImGuiHoveredFlags_DelayShort | ImGuiHoveredFlags_AllowWhenDisabled))
    tooltip(text);
}

void tooltip(std::string_view text) {
  if (!ImGui::BeginTooltip()) return;
  wrapped(text, 0, em(36));
  ImGui::EndTooltip();
}

float button_width(std::string_view text) {
  return text_size(text).x + 2 * ImGui::GetStyle().FramePadding.x;
}

bool button(Frame& frame, std::string_view name, std::string_view text, bool enabled) {
  return button(frame.probe, name, text, enabled);
}

bool button(Probe& probe, std::string_view name, std::string_view text, bool enabled) {
  ImGui::BeginDisabled(!enabled);
  const bool clicked = ImGui::Button(("##" + std::string(name)).c_str(),
                                     {button_width(text), ImGui::GetFrameHeight()});
  probe.item(name);
  const ImVec2 at = ImGui::GetItemRectMin();
  const ImVec2 padding = ImGui::GetStyle().FramePadding;
  draw_text({at.x + padding.x, at.y + padding.y}, 0, text);
  ImGui::EndDisabled();
  return clicked;
}

bool link(Frame& frame, std::string_view name, std::string_view text) {
  const float room = std::max(ImGui::GetContentRegionAvail().x, em());
  const ImVec2 size = text_size(text, room);
  const ImVec2 at = begin_text_group();
  ImGui::SetCursorScreenPos(at);
  const bool clicked =
      ImGui::InvisibleButton(std::string(name).c_str(), {std::max(size.x, 1.0F), size.y});
  frame.probe.item(name);
  const bool hovered = ImGui::IsItemHovered();
  ImGui::EndGroup();
  if (hovered) ImGui::SetMouseCursor(ImGuiMouseCursor_Hand);
  draw_text(at, hovered ? mix(frame.theme.accent, frame.theme.text, 0.5F) : frame.theme.accent,
            text, room);
  return clicked;
}

bool text_field(Frame& frame, std::string_view name, const char* placeholder, std::string& text,
                float width) {
  ImGui::SetNextItemWidth(width);
  const bool edited = ImGui::InputTextWithHint(("##" + std::string(name)).c_str(), placeholder,
                                               &text, ImGuiInputTextFlags_AutoSelectAll);
  frame.probe.item(name);
  return edited;
}

bool choice(Frame& frame, std::string_view name, std::span<const char* const> options,
            int& chosen) {
  const int before = chosen;
  ImGui::BeginGroup();
  for (int i = 0; i < std::ssize(options); ++i) {
    if (i > 0) ImGui::SameLine(0, em(0.1F));
    const bool on = i == before;
    if (on) {
      ImGui::PushStyleColor(ImGuiCol_Button, ImGui::GetColorU32(ImGuiCol_ButtonActive));
      ImGui::PushStyleColor(ImGuiCol_ButtonHovered, ImGui::GetColorU32(ImGuiCol_ButtonActive));
    }
    if (button(frame, fmt::format("{}.{}", name, i), options[i])) chosen = i;
    if (on) ImGui::PopStyleColor(2);
  }
  ImGui::EndGroup();
  return chosen != before;
}

void empty_state(Frame& frame, std::string_view name, std::string_view text) {
  frame.probe.show(name, text);
  const ImVec2 at = ImGui::GetCursorScreenPos();
  const ImVec2 room = ImGui::GetContentRegionAvail();
  const float wrap = std::clamp(room.x, em(), em(34));
  const ImVec2 size = text_size(text, wrap);
  draw_text({at.x + (room.x - size.x) / 2, at.y + std::max(0.0F, (room.y - size.y) / 2)},
            frame.theme.faint, text, wrap);
  ImGui::Dummy({size.x, size.y});
}

void pending(Frame& frame, std::string_view name, std::string_view error, float progress) {
  const std::string reading =
      progress < 0 ? "Reading…" : fmt::format("Reading… {:.0f}%", 100 * progress);
  empty_state(frame, name, error.empty() ? reading : error);
}

bool begin_dialog(const char* name, ImVec2 size) {
  const ImVec2 display = ImGui::GetIO().DisplaySize;
  ImGui::SetNextWindowPos({display.x / 2, display.y / 2}, ImGuiCond_Always, {0.5F, 0.5F});
  ImGui::SetNextWindowSize(
      {std::min(size.x, display.x - em(2)), std::min(size.y, display.y - em(2))});
  ImGui::PushStyleVar(ImGuiStyleVar_WindowPadding, {em(), em(0.8F)});
  const bool open = ImGui::BeginPopupModal(name, nullptr,
                                           ImGuiWindowFlags_NoDecoration | ImGuiWindowFlags_NoMove);
  ImGui::PopStyleVar();
  return open;
}

bool is_pressed(ImGuiKeyChord chord, bool repeats) {
  const auto key = static_cast<ImGuiKey>(chord & ~ImGuiMod_Mask_);
  return ImGui::IsKeyPressed(key, repeats) && modifiers_at(key) == (chord & ImGuiMod_Mask_);
}

bool was_clicked() {
  const ImGuiIO& io = ImGui::GetIO();
  return ImGui::IsMouseReleased(ImGuiMouseButton_Left) &&
         io.MouseDragMaxDistanceSqr[ImGuiMouseButton_Left] <
             io.MouseDragThreshold * io.MouseDragThreshold;
}

bool keys_are_free() {
  return !ImGui::GetIO().WantTextInput &&
         !ImGui::IsPopupOpen("", ImGuiPopupFlags_AnyPopupId | ImGuiPopupFlags_AnyPopupLevel);
}

ImU32 colour_of(const Theme& theme, Tone tone) {
  const std::array colours{theme.text, theme.faint, theme.good, theme.warning, theme.error};
  return colours.at(static_cast<size_t>(tone));
}

}  // namespace rankscope::gui
