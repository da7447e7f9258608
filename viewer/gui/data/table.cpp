#include "viewer/gui/data/table.h"

#include <absl/strings/ascii.h>
#include <algorithm>
#include <atomic>
#include <cmath>
#include <sstream>

#include "formats/base/terminal.h"
#include "viewer/findings/phrases.h"

namespace rankscope::gui {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

// Puts each run of digits after its length, so that `layers.2` sorts before `layers.10`.
std::string natural_key(std::string_view text) {
  std::string key;
  for (size_t i = 0; i < text.size(); ++i) {
    if (is_digit(text[i]) && (i == 0 || !is_digit(text[i - 1]))) {
      const size_t digits = std::find_if_not(text.begin() + i, text.end(), is_digit) - &text[i];
      key += static_cast<char>('0' + std::min<size_t>(digits, 40));
    }
    key += text[i];
  }
  return absl::AsciiStrToLower(key);
}

bool matches(const std::vector<Cell>& row, const std::vector<std::string>& words) {
  if (words.empty()) return true;
  std::string text;
  for (const Cell& cell : row) text += absl::AsciiStrToLower(cell.text) + "\n";
  return std::ranges::all_of(
      words, [&](const std::string& word) { return text.find(word) != std::string::npos; });
}

}  // namespace

Cell count_cell(int64_t count) {
  return {analysis::with_commas(count), Tone::plain, static_cast<double>(count)};
}

uint64_t new_table_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

std::vector<size_t> arrange(const Table& table, const TableOrder& order) {
  std::vector<std::string> words;
  std::istringstream filter(absl::AsciiStrToLower(order.filter));
  for (std::string word; filter >> word;) words.push_back(word);
  std::vector<size_t> rows;
  for (size_t row = 0; row < table.rows.size(); ++row) {
    if (matches(table.rows[row], words)) rows.push_back(row);
  }
  if (!order.column) return rows;

  // NaN sorts as the largest number, and cells without a number as the smallest.
  std::vector<std::pair<double, std::string>> keys(table.rows.size(), {-INFINITY, ""});
  for (const size_t row : rows) {
    if (*order.column >= table.rows[row].size()) continue;
    const Cell& cell = table.rows[row][*order.column];
    if (cell.number) {
      keys[row].first = std::isnan(*cell.number) ? INFINITY : *cell.number;
    } else {
      keys[row].second = natural_key(cell.text);
    }
  }
  std::ranges::stable_sort(rows, [&](size_t a, size_t b) {
    return order.descending ? keys[b] < keys[a] : keys[a] < keys[b];
  });
  return rows;
}

std::string table_text(const Table& table, const TableOrder& order) {
  std::string out;
  const auto add = [&](size_t column, std::string_view cell) {
    if (column > 0) out += '\t';
    // A spreadsheet would take these for the start of a formula.
    const bool signed_number =
        cell.size() > 1 && is_digit(cell[1]) && cell.find_first_of("(|!") == std::string_view::npos;
    if (cell.size() > 1 && (cell[0] == '=' || cell[0] == '@' ||
                            ((cell[0] == '+' || cell[0] == '-') && !signed_number)))
      out += '\'';
    out += text::printable(cell);
  };
  for (size_t i = 0; i < table.columns.size(); ++i) add(i, table.columns[i].name);
  out += '\n';
  for (const size_t row : arrange(table, order)) {
    for (size_t i = 0; i < table.rows[row].size(); ++i) add(i, table.rows[row][i].text);
    out += '\n';
  }
  return out;
}

}  // namespace rankscope::gui
