// A table as plain data, with its sorting and filtering.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rankscope::gui {

enum class Tone { plain, faint, good, warning, error };

struct Cell {
  std::string text;
  Tone tone = Tone::plain;
  std::optional<double> number;  // sorts by this, and aligns to the right
  std::optional<float> bar;      // from 0 to 1, drawn behind the text
};

Cell count_cell(int64_t count);

struct Column {
  std::string name;
  bool stretch = false;  // shares the spare width; the others fit their contents
  bool sites = false;    // a text that is too long keeps its end
};

uint64_t new_table_id();

// Not to be changed once it has been drawn: views cache their layout by its id.
struct Table {
  std::vector<Column> columns;
  std::vector<std::vector<Cell>> rows;
  uint64_t id = new_table_id();
};

struct TableOrder {
  std::string filter;            // words that must all occur in a row, in any case
  std::optional<size_t> column;  // unset keeps the table's own order
  bool descending = false;
  bool operator==(const TableOrder&) const = default;
};

// The indices of the rows to show.
std::vector<size_t> arrange(const Table& table, const TableOrder& order);

// Tab-separated, with a heading.
std::string table_text(const Table& table, const TableOrder& order = {});

}  // namespace rankscope::gui
