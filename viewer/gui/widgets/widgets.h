// Pieces that panes share. All of them draw a trace's text as it is: never pass that text to ImGui
// as a format or as a label, where `%` and `##` mean something.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "viewer/gui/data/table.h"
#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

// Colour 0 is the theme's text colour, and a `wrap` of 0 is none.
ImVec2 text_size(std::string_view text, float wrap = 0);
void draw_text(ImVec2 at, ImU32 colour, std::string_view text, float wrap = 0);
void label(std::string_view text, ImU32 colour = 0);
void paragraph(std::string_view text, ImU32 colour = 0);  // wrapped
void heading(const Theme& theme, std::string_view text);  // bold, and `fitted`
// One line, ending in an ellipsis and with a tooltip if it is wider than `width` (0: what is left).
void fitted(std::string_view text, ImU32 colour = 0, float width = 0);
// The same, straight into the window's draw list.
void draw_fitted(ImVec2 at, float width, ImU32 colour, std::string_view text);
// Leaves out the middle instead: a site's layer is at its start, and its operation at its end.
void draw_abridged(ImVec2 at, float width, ImU32 colour, std::string_view name);
// A word on a rounded fill.
void badge(std::string_view text, ImU32 fill);
// Stays on the line if something this wide still fits there.
void same_line_if_fits(float width);
// While the last item is hovered.
void hint(std::string_view text);
// At the mouse, now.
void tooltip(std::string_view text);

// These also tell the probe their `name`, which is their ImGui id too.
bool button(Frame& frame, std::string_view name, std::string_view text, bool enabled = true);
bool button(Probe& probe, std::string_view name, std::string_view text, bool enabled = true);
float button_width(std::string_view text);
bool link(Frame& frame, std::string_view name, std::string_view text);
bool text_field(Frame& frame, std::string_view name, const char* placeholder, std::string& text,
                float width);  // true if it was edited
// Buttons in a row, one of them chosen; the probe knows them as NAME.0, NAME.1 and so on.
bool choice(Frame& frame, std::string_view name, std::span<const char* const> options, int& chosen);

// Centred in what is left of the pane: why it has nothing to show, and what would fill it.
void empty_state(Frame& frame, std::string_view name, std::string_view text);
// The error if there is one, or else "Reading…" with the progress, unless that is negative.
void pending(Frame& frame, std::string_view name, std::string_view error, float progress);

// A centred modal popup, as large as the window allows. If true, end it with ImGui::EndPopup.
bool begin_dialog(const char* name, ImVec2 size);

// The button came up in this frame without a drag.
bool was_clicked();

// Single keys are free to act as shortcuts: nobody is typing, and no dialog is open.
bool keys_are_free();
// With exactly these modifiers held when the key went down.
bool is_pressed(ImGuiKeyChord chord, bool repeats = true);

ImU32 colour_of(const Theme& theme, Tone tone);

}  // namespace rankscope::gui
