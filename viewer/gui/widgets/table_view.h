#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "viewer/gui/data/table.h"
#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

// Sortable by a click on a heading. Draws only the rows in view.
class TableView {
 public:
  struct Options {
    bool filter = true;              // a field above the table
    float height = 0;                // 0 takes what is left
    std::optional<size_t> selected;  // a row to highlight, and to scroll to when it changes
  };

  // Returns the row that was clicked. The probe gets NAME.filter, NAME.column.N, NAME.row.N
  // (as arranged) and NAME.rows (their count).
  std::optional<size_t> draw(Frame& frame, std::string_view name, const Table& table,
                             const Options& options);

  // Room for the headings and this many rows.
  static float height_of(size_t rows);

  [[nodiscard]] const TableOrder& order() const { return order_; }

 private:
  void refresh(const Table& table);
  void draw_headings(Frame& frame, std::string_view name, const Table& table);
  std::optional<size_t> draw_rows(Frame& frame, std::string_view name, const Table& table,
                                  std::optional<size_t> selected);

  TableOrder order_;
  std::optional<TableOrder> arranged_for_;
  uint64_t table_id_ = 0;
  std::vector<size_t> rows_;
  std::vector<float> widths_;  // in ems
  std::vector<bool> numeric_;
  std::optional<size_t> scrolled_to_;
};

}  // namespace rankscope::gui
