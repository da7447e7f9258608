#include "viewer/gui/data/inspect/grid.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "viewer/model/placement.h"

namespace rankscope::inspect {
namespace {

std::string range_text(int64_t first, int64_t span) {
  return span > 1 ? fmt::format("{}-{}", first, first + span - 1) : fmt::to_string(first);
}

std::optional<Ruler> join(const Ruler& a, const Ruler& b) {
  if (a == b) return a;
  if (a.tokens != b.tokens || !a.names.empty() || !b.names.empty()) return std::nullopt;
  Ruler both{.unit = b.unit, .tokens = b.tokens};
  for (const Ruler* ruler : {&a, &b}) {
    for (size_t i = 0; i < ruler->size; ++i) both.keys.push_back(ruler->key(i));
  }
  std::ranges::sort(both.keys);
  both.keys.erase(std::unique(both.keys.begin(), both.keys.end()), both.keys.end());
  both.size = both.keys.size();
  return both;
}

void spread(Grid& grid, const Ruler& x, const Ruler& y) {
  if (grid.x == x && grid.y == y) return;
  const auto places = [](const Ruler& from, const Ruler& to) {
    std::vector<size_t> result(from.size);
    for (size_t i = 0; i < from.size; ++i) {
      result[i] = from == to ? i : std::ranges::lower_bound(to.keys, from.key(i)) - to.keys.begin();
    }
    return result;
  };
  const std::vector<size_t> across = places(grid.x, x);
  const std::vector<size_t> down = places(grid.y, y);
  Grid wider = Grid::blank(x, y);
  for (size_t cell = 0; cell < grid.cells.size(); ++cell) {
    if (!grid.has(cell)) continue;
    wider.raise(across[grid.x_of(cell)], down[grid.y_of(cell)], grid.cells[cell]);
  }
  wider.measure();
  grid = std::move(wider);
}

}  // namespace

std::string Ruler::tick(size_t index) const {
  if (!names.empty()) return names[index];
  if (key(index) < 0) return "pad";
  if (!tokens) return fmt::to_string(key(index));
  const auto token = analysis::Token::from_key(key(index));
  return fmt::format("{}:{}", token.sample, token.position);
}

std::string Ruler::describe(size_t index) const {
  if (!names.empty()) return unit.empty() ? names[index] : unit + " " + names[index];
  if (key(index) < 0) return fmt::format("padding at local row {}", index);
  if (!tokens) return unit.empty() ? "" : unit + " " + range_text(key(index), span);
  const auto token = analysis::Token::from_key(key(index));
  return fmt::format("sample {}, position {}{}", token.sample, range_text(token.position, span),
                     token.copy > 0 ? fmt::format(", copy {}", token.copy) : "");
}

Grid Grid::blank(Ruler x, Ruler y) {
  const size_t size = x.size * y.size;
  return {.x = std::move(x),
          .y = std::move(y),
          .cells = std::vector<double>(size),
          .missing = std::vector<bool>(size, true)};
}

std::string Grid::describe(size_t cell) const {
  std::string first = y.describe(y_of(cell));
  std::string second = x.describe(x_of(cell));
  if (column_major) std::swap(first, second);
  return first.empty() || second.empty() ? first + second : first + ", " + second;
}

void Grid::raise(size_t across, size_t down, double value) {
  const size_t cell = index(across, down);
  if (!has(cell) || stands_out(value, cells[cell])) cells[cell] = value;
  if (!missing.empty()) missing[cell] = false;
}

void Grid::measure() {
  low = std::numeric_limits<double>::infinity();
  high = -low;
  non_finite = 0;
  for (size_t cell = 0; cell < cells.size(); ++cell) {
    if (!has(cell)) continue;
    if (std::isfinite(cells[cell])) {
      low = std::min(low, cells[cell]);
      high = std::max(high, cells[cell]);
    } else {
      ++non_finite;
    }
  }
  if (low > high) low = high = 0;
}

bool stands_out(double value, double other) {
  return !std::isnan(other) && !(std::abs(value) <= std::abs(other));
}

std::optional<Grid> subtract(Grid& a, Grid& b) {
  const std::optional<Ruler> x = join(a.x, b.x);
  const std::optional<Ruler> y = join(a.y, b.y);
  if (!x || !y || x->size * y->size > 4 * (a.cells.size() + b.cells.size())) return std::nullopt;
  spread(a, *x, *y);
  spread(b, *x, *y);
  Grid difference = b;
  difference.missing.assign(b.cells.size(), false);
  for (size_t cell = 0; cell < b.cells.size(); ++cell) {
    const size_t same =
        a.column_major == b.column_major ? cell : a.index(b.x_of(cell), b.y_of(cell));
    const double from = a.cells[same];
    const double to = b.cells[cell];
    difference.missing[cell] = !a.has(same) || !b.has(cell);
    difference.cells[cell] = from == to || (std::isnan(from) && std::isnan(to)) ? 0 : to - from;
  }
  difference.measure();
  return difference;
}

Window Window::within(size_t size) const {
  const auto whole = static_cast<double>(size);
  if (!(end > begin) || length() >= whole) return {0, whole};
  const double first = std::clamp(begin, 0.0, whole - length());
  return {first, first + length()};
}

Window Window::zoomed(double factor, double anchor, size_t size) const {
  const Window now = within(size);
  const double next = std::max(now.length() / factor, 4.0);
  const double first = now.begin + anchor * (now.length() - next);
  return Window{first, first + next}.within(size);
}

Window Window::moved(double cells, size_t size) const {
  const Window now = within(size);
  return Window{now.begin + cells, now.end + cells}.within(size);
}

Bins Bins::covering(Window window, size_t size, size_t most) {
  window = window.within(size);
  const auto step = static_cast<size_t>(
      std::max(1.0, std::ceil(window.length() / static_cast<double>(std::max<size_t>(most, 1)))));
  const size_t first = static_cast<size_t>(window.begin) / step * step;
  const size_t last = (static_cast<size_t>(std::ceil(window.end)) + step - 1) / step * step;
  return {first, std::min(last, size) - first, step};
}

Picture reduce(const Grid& grid, Bins x, Bins y) {
  Picture picture{x, y, std::vector<size_t>(x.size() * y.size(), Picture::nothing)};
  // In the order of memory.
  const Bins outer = grid.column_major ? x : y;
  const Bins inner = grid.column_major ? y : x;
  const size_t line_length = grid.column_major ? grid.y.size : grid.x.size;
  for (size_t line = 0; line < outer.count; ++line) {
    const size_t start = (outer.first + line) * line_length + inner.first;
    const size_t across = line / outer.step;
    for (size_t bin = 0; bin < inner.size(); ++bin) {
      size_t& best =
          picture.cells[grid.column_major ? bin * x.size() + across : across * x.size() + bin];
      const size_t end = start + std::min((bin + 1) * inner.step, inner.count);
      for (size_t cell = start + bin * inner.step; cell < end; ++cell) {
        if (grid.has(cell) &&
            (best == Picture::nothing || stands_out(grid.cells[cell], grid.cells[best]))) {
          best = cell;
        }
      }
    }
  }
  int64_t sample = -1;
  for (size_t i = x.first; grid.x.tokens && i < x.first + x.count; ++i) {
    if (grid.x.key(i) < 0) continue;
    const int64_t next = analysis::Token::from_key(grid.x.key(i)).sample;
    if (std::exchange(sample, next) != next) picture.samples.emplace_back(i, sample);
  }
  return picture;
}

Scale Scale::of(const Grid& grid, int decades) {
  return {std::max(std::abs(grid.low), std::abs(grid.high)), grid.low < 0, decades};
}

float Scale::share(double value) const {
  if (top == 0 || value == 0) return 0;
  double size = std::min(std::abs(value) / top, 1.0);
  if (decades > 0) size = std::max(1 + std::log10(size) / decades, 0.0);
  return static_cast<float>(std::copysign(size, value));
}

Histogram histogram_of(const Grid& grid, size_t bins) {
  const auto count = static_cast<double>(bins);
  // Each end is divided by itself, since their distance can overflow.
  Histogram histogram{grid.low, grid.high / count - grid.low / count, std::vector<double>(bins)};
  if (!(histogram.width > 0)) {
    histogram.width = std::max(std::abs(grid.low), 1.0) / count;
    histogram.low -= histogram.width * count / 2;
  }
  for (size_t cell = 0; cell < grid.cells.size(); ++cell) {
    if (!grid.has(cell) || !std::isfinite(grid.cells[cell])) continue;
    const double bin = grid.cells[cell] / histogram.width - histogram.low / histogram.width;
    ++histogram.counts[static_cast<size_t>(std::clamp(bin, 0.0, count - 1))];
  }
  return histogram;
}

std::string number_text(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "+Inf" : "-Inf";
  if (value == std::trunc(value) && std::abs(value) < 1e9) return fmt::format("{:.0f}", value);
  return fmt::format("{:.4g}", value);
}

}  // namespace rankscope::inspect
