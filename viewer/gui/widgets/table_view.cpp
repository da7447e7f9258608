#include "viewer/gui/widgets/table_view.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/findings/phrases.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

// In ems.
constexpr float widest_column = 22;
constexpr float narrowest_stretch = 9;

float row_height() { return em() + 2 * ImGui::GetStyle().CellPadding.y; }

void draw_cell(const Theme& theme, const Column& column, const Cell& cell, bool to_the_right) {
  const ImVec2 at = ImGui::GetCursorScreenPos();
  const float width = ImGui::GetContentRegionAvail().x;
  const ImU32 colour = colour_of(theme, cell.tone);
  if (cell.bar && *cell.bar > 0) {
    ImGui::GetWindowDrawList()->AddRectFilled(
        at, {at.x + std::max(1.0F, width * std::min(*cell.bar, 1.0F)), at.y + em()},
        with_alpha(cell.tone == Tone::plain ? theme.accent : colour, 0.25F), em(0.15F));
  }
  const float spare = width - text_size(cell.text).x;
  const auto draw = column.sites ? draw_abridged : draw_fitted;
  draw({at.x + (to_the_right ? std::max(spare, 0.0F) : 0), at.y}, width, colour, cell.text);
  if (spare < -0.5F && ImGui::IsWindowHovered() &&
      ImGui::IsMouseHoveringRect(at, {at.x + width, at.y + em()}))
    tooltip(cell.text);
}

}  // namespace

float TableView::height_of(size_t rows) { return static_cast<float>(rows + 1) * row_height() + 2; }

void TableView::refresh(const Table& table) {
  if (table.id != table_id_) {
    table_id_ = table.id;
    arranged_for_.reset();
    scrolled_to_.reset();
    widths_.clear();
    numeric_.clear();
    for (size_t i = 0; i < table.columns.size(); ++i) {
      // Only texts that are nearly the longest so far are worth measuring.
      size_t longest = 0;
      float width = text_size(table.columns[i].name).x + em(0.9F);
      bool numeric = false;
      for (const std::vector<Cell>& row : table.rows) {
        if (i >= row.size()) continue;
        numeric = numeric || (row[i].number && !table.columns[i].stretch);
        if (row[i].text.size() + (table.rows.size() < 2000 ? 4 : 0) <= longest) continue;
        longest = std::max(longest, row[i].text.size());
        width = std::max(width, text_size(row[i].text).x);
      }
      widths_.push_back(std::min(width / em() + 0.1F, widest_column));
      numeric_.push_back(numeric);
    }
  }
  if (arranged_for_ == order_) return;
  rows_ = arrange(table, order_);
  arranged_for_ = order_;
}

void TableView::draw_headings(Frame& frame, std::string_view name, const Table& table) {
  ImGui::TableNextRow(ImGuiTableRowFlags_Headers, row_height());
  for (size_t i = 0; i < table.columns.size(); ++i) {
    if (!ImGui::TableSetColumnIndex(static_cast<int>(i))) continue;
    const ImVec2 at = ImGui::GetCursorScreenPos();
    const float width = ImGui::GetContentRegionAvail().x;
    const bool sorted = order_.column == i;
    ImGui::PushID(static_cast<int>(i));
    // Numbers start with the largest. The third click restores the table's own order.
    if (ImGui::Selectable("##heading")) {
      const bool third = sorted && order_.descending != numeric_[i];
      order_.descending = sorted ? !order_.descending : static_cast<bool>(numeric_[i]);
      order_.column = third ? std::nullopt : std::optional(i);
    }
    ImGui::PopID();
    frame.probe.item(fmt::format("{}.column.{}", name, i));
    const float text = std::min(text_size(table.columns[i].name).x, width);
    const float left = at.x + (numeric_[i] ? width - text : 0);
    draw_fitted({left, at.y}, width, sorted ? frame.theme.text : frame.theme.faint,
                table.columns[i].name);
    if (!sorted) continue;
    const float x = numeric_[i] ? left - em(0.5F) : left + text + em(0.5F);
    const float base = at.y + em(order_.descending ? 0.35F : 0.7F);
    const float tip = at.y + em(order_.descending ? 0.7F : 0.35F);
    ImGui::GetWindowDrawList()->AddTriangleFilled({x - em(0.25F), base}, {x + em(0.25F), base},
                                                  {x, tip}, frame.theme.accent);
  }
}

std::optional<size_t> TableView::draw_rows(Frame& frame, std::string_view name, const Table& table,
                                           std::optional<size_t> selected) {
  if (selected && selected != scrolled_to_) {
    const auto at = std::ranges::find(rows_, *selected);
    const float top = static_cast<float>(at - rows_.begin()) * row_height();
    const float room = ImGui::GetWindowHeight() - 2 * row_height();
    if (at != rows_.end() && (top < ImGui::GetScrollY() || top > ImGui::GetScrollY() + room))
      ImGui::SetScrollY(top - std::floor(room / 2 / row_height()) * row_height());
  }
  scrolled_to_ = selected;
  std::optional<size_t> clicked;
  ImGuiListClipper clipper;
  clipper.Begin(static_cast<int>(rows_.size()), row_height());
  while (clipper.Step()) {
    for (int shown = clipper.DisplayStart; shown < clipper.DisplayEnd; ++shown) {
      const size_t row = rows_[shown];
      ImGui::TableNextRow(0, row_height());
      ImGui::TableSetColumnIndex(0);
      const ImVec2 at = ImGui::GetCursorScreenPos();
      ImGui::PushID(shown);
      if (ImGui::Selectable("##row", selected == row, ImGuiSelectableFlags_SpanAllColumns))
        clicked = row;
      ImGui::PopID();
      std::string text;
      if (frame.probe.enabled) frame.probe.item(fmt::format("{}.row.{}", name, shown));
      for (size_t i = 0; i < std::min(table.rows[row].size(), table.columns.size()); ++i) {
        if (frame.probe.enabled) text += (i > 0 ? "\t" : "") + table.rows[row][i].text;
        if (i == 0) ImGui::SetCursorScreenPos(at);
        if (i == 0 || ImGui::TableSetColumnIndex(static_cast<int>(i)))
          draw_cell(frame.theme, table.columns[i], table.rows[row][i], numeric_[i]);
        if (i == 0) ImGui::Dummy({0, em()});
      }
      if (frame.probe.enabled) frame.probe.show(fmt::format("{}.row.{}", name, shown), text);
    }
  }
  return clicked;
}

std::optional<size_t> TableView::draw(Frame& frame, std::string_view name, const Table& table,
                                      const Options& options) {
  if (options.filter)
    text_field(frame, fmt::format("{}.filter", name), "Filter", order_.filter, em(11));
  const bool rearranged = arranged_for_ && arranged_for_ != order_;
  refresh(table);
  if (options.filter) {
    const std::string count = analysis::counted(std::ssize(table.rows), "row");
    ImGui::SameLine();
    fitted(rows_.size() == table.rows.size() ? count : fmt::format("{} of {}", rows_.size(), count),
           frame.theme.faint);
  }
  frame.probe.show(fmt::format("{}.rows", name), std::to_string(rows_.size()));
  if (table.columns.empty()) return std::nullopt;

  const ImGuiStyle& style = ImGui::GetStyle();
  float needed = 0;
  for (size_t i = 0; i < widths_.size(); ++i) {
    needed += em(table.columns[i].stretch ? std::min(widths_[i], narrowest_stretch) : widths_[i]) +
              2 * style.CellPadding.x;
  }
  const bool too_wide = needed > ImGui::GetContentRegionAvail().x - style.ScrollbarSize;
  const ImGuiTableFlags flags = ImGuiTableFlags_ScrollY | ImGuiTableFlags_RowBg |
                                ImGuiTableFlags_PadOuterX |
                                (too_wide ? ImGuiTableFlags_ScrollX : 0);
  const float height =
      options.height > 0 ? options.height : std::max(ImGui::GetContentRegionAvail().y, em(5));
  if (!ImGui::BeginTable(std::string(name).c_str(), static_cast<int>(widths_.size()), flags,
                         {0, height}, too_wide ? needed : 0))
    return std::nullopt;
  ImGui::TableSetupScrollFreeze(0, 1);
  for (size_t i = 0; i < widths_.size(); ++i) {
    ImGui::TableSetupColumn(
        "",
        table.columns[i].stretch ? ImGuiTableColumnFlags_WidthStretch
                                 : ImGuiTableColumnFlags_WidthFixed,
        // One very long name must not starve the other columns.
        em(table.columns[i].stretch ? std::min(widths_[i], 1.6F * narrowest_stretch) : widths_[i]));
  }
  if (rearranged) ImGui::SetScrollY(0);
  draw_headings(frame, name, table);
  const std::optional<size_t> clicked = draw_rows(frame, name, table, options.selected);
  ImGui::EndTable();
  return clicked;
}

}  // namespace rankscope::gui
