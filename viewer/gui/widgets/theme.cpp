#include "viewer/gui/widgets/theme.h"

#include <implot.h>

#include <algorithm>
#include <cmath>

namespace rankscope::gui {
namespace {

constexpr ImU32 rgb(uint32_t hex) {
  return IM_COL32(hex >> 16, (hex >> 8) & 0xff, hex & 0xff, 0xff);
}

void set_sizes(ImGuiStyle& style, float scale) {
  style.WindowPadding = {8, 6};
  style.FramePadding = {7, 3};
  style.ItemSpacing = {6, 4};
  style.CellPadding = {6, 2};
  style.ScrollbarSize = 11;
  style.WindowRounding = style.PopupRounding = 5;
  style.ChildRounding = style.FrameRounding = style.GrabRounding = style.TabRounding = 3;
  style.ScaleAllSizes(scale);
  style.FontSizeBase = 15;
  style.FontScaleDpi = scale;
}

void set_colours(ImGuiStyle& style, const Theme& theme) {
  const auto set = [&](ImU32 colour, std::initializer_list<ImGuiCol> parts) {
    for (const ImGuiCol part : parts) style.Colors[part] = ImColor(colour);
  };
  const auto lifted = [&](float share) { return mix(theme.background, theme.text, share); };
  const auto tinted = [&](float share) { return mix(theme.background, theme.accent, share); };
  set(theme.text, {ImGuiCol_Text, ImGuiCol_InputTextCursor});
  set(theme.faint, {ImGuiCol_TextDisabled});
  set(theme.dark ? rgb(0x101216) : rgb(0xe4e7ec), {ImGuiCol_WindowBg, ImGuiCol_MenuBarBg});
  set(0, {ImGuiCol_ChildBg, ImGuiCol_ScrollbarBg, ImGuiCol_TableRowBg});
  set(theme.raised, {ImGuiCol_PopupBg, ImGuiCol_TableHeaderBg, ImGuiCol_Tab, ImGuiCol_TabDimmed});
  set(theme.line,
      {ImGuiCol_Border, ImGuiCol_Separator, ImGuiCol_TableBorderStrong, ImGuiCol_TableBorderLight});
  set(lifted(0.11F), {ImGuiCol_FrameBg, ImGuiCol_Button, ImGuiCol_TitleBg, ImGuiCol_TitleBgActive});
  set(lifted(0.2F), {ImGuiCol_FrameBgHovered, ImGuiCol_ButtonHovered, ImGuiCol_TabHovered});
  set(lifted(0.26F), {ImGuiCol_ScrollbarGrab});
  set(lifted(0.4F), {ImGuiCol_ScrollbarGrabHovered, ImGuiCol_ScrollbarGrabActive});
  set(with_alpha(theme.text, 0.03F), {ImGuiCol_TableRowBgAlt});
  set(with_alpha(theme.text, 0.1F), {ImGuiCol_HeaderHovered});
  set(tinted(0.26F),
      {ImGuiCol_Header, ImGuiCol_TabSelected, ImGuiCol_TabDimmedSelected, ImGuiCol_FrameBgActive});
  set(tinted(0.4F), {ImGuiCol_HeaderActive, ImGuiCol_ButtonActive, ImGuiCol_TextSelectedBg});
  set(theme.accent, {ImGuiCol_CheckMark, ImGuiCol_SliderGrab, ImGuiCol_SliderGrabActive,
                     ImGuiCol_TextLink, ImGuiCol_PlotHistogram, ImGuiCol_SeparatorHovered,
                     ImGuiCol_SeparatorActive, ImGuiCol_NavCursor});
  set(IM_COL32(0, 0, 0, theme.dark ? 150 : 80), {ImGuiCol_ModalWindowDimBg});
}

void set_plot_style(const Theme& theme, float scale) {
  ImPlotStyle& style = ImPlot::GetStyle() = ImPlotStyle();
  for (ImVec2* size : {&style.LegendPadding, &style.LegendInnerPadding, &style.LegendSpacing,
                       &style.LabelPadding, &style.MajorTickLen, &style.MinorTickLen})
    *size = {size->x * scale * 0.7F, size->y * scale * 0.7F};
  style.PlotPadding = {5 * scale, 5 * scale};
  style.PlotMinSize = {40 * scale, 30 * scale};
  style.FitPadding = {0.06F, 0.15F};
  style.LineWeight = 1.5F * scale;
  style.MarkerSize = 2.5F * scale;
  style.Colors[ImPlotCol_FrameBg] = style.Colors[ImPlotCol_PlotBg] = {0, 0, 0, 0};
  style.Colors[ImPlotCol_PlotBorder] = ImColor(theme.line);
  style.Colors[ImPlotCol_AxisGrid] = ImColor(with_alpha(theme.line, 0.7F));
  style.Colors[ImPlotCol_AxisText] = ImColor(theme.faint);
  const char* name = theme.dark ? "rankscope dark" : "rankscope light";
  style.Colormap = ImPlot::GetColormapIndex(name);
  if (style.Colormap < 0)
    style.Colormap = ImPlot::AddColormap(name, theme.series.data(), theme.series.size());
}

}  // namespace

ImU32 Theme::of(Health health) const {
  const ImU32 healthy = mix(background, compute, 0.45F);
  const std::array fills{raised, healthy, waiting, diverged, non_finite, dead};
  return fills.at(static_cast<size_t>(health));
}

ImU32 Theme::of(analysis::Severity severity) const {
  if (severity == analysis::Severity::error) return error;
  return severity == analysis::Severity::warning ? warning : note;
}

ImU32 Theme::of(analysis::Verdict verdict) const {
  if (verdict == analysis::Verdict::ok) return good;
  return verdict == analysis::Verdict::inconclusive ? warning : error;
}

Theme make_theme(bool dark) {
  const auto pick = [dark](uint32_t on_dark, uint32_t on_light) {
    return rgb(dark ? on_dark : on_light);
  };
  return {
      .dark = dark,
      .background = pick(0x1a1d23, 0xffffff),
      .raised = pick(0x242830, 0xf1f3f6),
      .line = pick(0x363c47, 0xd0d5dd),
      .text = pick(0xe4e7ec, 0x1a1f28),
      .faint = pick(0x9aa3b2, 0x5b6472),
      .accent = pick(0x56b4e9, 0x0067a3),
      .cursor = pick(0xffffff, 0x000000),
      .error = pick(0xff8552, 0xb84300),
      .warning = pick(0xf0d042, 0x7d6200),
      .note = pick(0x8fb8d8, 0x3f6485),
      .good = pick(0x2fc79b, 0x007555),
      .compute = pick(0x2f7fb8, 0x62aede),
      .transfer = pick(0x009e73, 0x2bb38c),
      .waiting = pick(0x6e6530, 0xf2e6a0),
      .other = pick(0x4a5160, 0xc3c9d3),
      .non_finite = pick(0xe8590c, 0xd55e00),
      .diverged = pick(0xcc79a7, 0xcc79a7),
      .dead = pick(0xf2f2f2, 0x22252b),
      .series = {pick(0x56b4e9, 0x0072b2), pick(0xe69f00, 0xd98e00), rgb(0x009e73), rgb(0xcc79a7),
                 pick(0xf0e442, 0x8f8500), pick(0x0072b2, 0x56b4e9), rgb(0xd55e00), rgb(0x8a909b)}};
}

void apply_theme(const Theme& theme, float scale) {
  ImGuiStyle& style = ImGui::GetStyle() = ImGuiStyle();
  (theme.dark ? ImGui::StyleColorsDark : ImGui::StyleColorsLight)(&style);
  set_sizes(style, scale);
  set_colours(style, theme);
  set_plot_style(theme, scale);
}

ImU32 ink_on(ImU32 fill) {
  const ImVec4 colour = ImColor(fill);
  const float light = 0.2126F * std::pow(colour.x, 2.2F) + 0.7152F * std::pow(colour.y, 2.2F) +
                      0.0722F * std::pow(colour.z, 2.2F);
  return light > 0.21F ? rgb(0x0c0e12) : rgb(0xffffff);
}

ImU32 with_alpha(ImU32 colour, float alpha) {
  const auto level = static_cast<ImU32>(std::lround(std::clamp(alpha, 0.0F, 1.0F) * 255));
  return (colour & ~IM_COL32_A_MASK) | level << IM_COL32_A_SHIFT;
}

ImU32 mix(ImU32 from, ImU32 to, float share) {
  const ImVec4 a = ImColor(from);
  const ImVec4 b = ImColor(to);
  return ImGui::ColorConvertFloat4ToU32({std::lerp(a.x, b.x, share), std::lerp(a.y, b.y, share),
                                         std::lerp(a.z, b.z, share), std::lerp(a.w, b.w, share)});
}

ImU32 sequential_colour(float value) {
  return ImGui::ColorConvertFloat4ToU32(
      ImPlot::SampleColormap(value > 0 ? std::min(value, 1.0F) : 0, ImPlotColormap_Viridis));
}

}  // namespace rankscope::gui
