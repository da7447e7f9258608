// A matrix to look at: its axes, the part in view, and what stands for many cells in one pixel.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rankscope::inspect {

struct Ruler {
  std::string unit;  // "column"
  size_t size = 1;
  std::vector<int64_t> keys;       // what each cell holds, if not its index; negative for padding
  bool tokens = false;             // the keys are those of tokens
  std::vector<std::string> names;  // instead of keys
  int64_t span = 1;                // how many, from its key on, a cell stands for

  [[nodiscard]] int64_t key(size_t index) const {
    return keys.empty() ? static_cast<int64_t>(index) : keys[index];
  }
  // "17", or "2:17" for a token.
  [[nodiscard]] std::string tick(size_t index) const;
  // "column 17", or "sample 2, position 17". Empty if the ruler has no unit.
  [[nodiscard]] std::string describe(size_t index) const;
  bool operator==(const Ruler&) const = default;
};

struct Grid {
  Ruler x;
  Ruler y;
  bool column_major = false;
  std::vector<double> cells;
  std::vector<bool> missing;  // empty if none is
  // Set by `measure`, over the cells that are not missing.
  double low = 0;
  double high = 0;
  size_t non_finite = 0;

  // With every cell missing.
  static Grid blank(Ruler x, Ruler y);

  [[nodiscard]] size_t index(size_t across, size_t down) const {
    return column_major ? across * y.size + down : down * x.size + across;
  }
  [[nodiscard]] size_t x_of(size_t cell) const {
    return column_major ? cell / y.size : cell % x.size;
  }
  [[nodiscard]] size_t y_of(size_t cell) const {
    return column_major ? cell % y.size : cell / x.size;
  }
  [[nodiscard]] bool has(size_t cell) const { return missing.empty() || !missing[cell]; }
  // "sample 2, position 17, column 5".
  [[nodiscard]] std::string describe(size_t cell) const;

  // Keeps whichever stands out more: the value, or what the cell holds.
  void raise(size_t across, size_t down, double value);
  void measure();
};

// A NaN before an infinity, before the larger magnitude.
bool stands_out(double value, double other);

// Gives both grids the cells of either, and returns b - a. Nothing if their axes cannot be matched.
// Equal infinities, and two NaNs, differ by 0.
std::optional<Grid> subtract(Grid& a, Grid& b);

// The part of an axis that is in view, in cells.
struct Window {
  double begin = 0;
  double end = 0;  // not above `begin` means all

  [[nodiscard]] double length() const { return end - begin; }
  [[nodiscard]] Window within(size_t size) const;
  // What lies `anchor` of the way along stays there.
  [[nodiscard]] Window zoomed(double factor, double anchor, size_t size) const;
  [[nodiscard]] Window moved(double cells, size_t size) const;
};

// Cells `first` up to `first + count`, in bins of `step`.
struct Bins {
  size_t first = 0;
  size_t count = 0;
  size_t step = 1;

  // At most about `most` bins, with edges that stay put while the window moves.
  static Bins covering(Window window, size_t size, size_t most);
  [[nodiscard]] size_t size() const { return (count + step - 1) / step; }
  bool operator==(const Bins&) const = default;
};

struct Picture {
  static constexpr size_t nothing = SIZE_MAX;
  Bins x;
  Bins y;
  // For each bin, row by row, the grid's cell that stands out most in it.
  std::vector<size_t> cells;
  // Where tokens run across: the cells in view at which a sample begins, with its number.
  std::vector<std::pair<size_t, int64_t>> samples;
};

Picture reduce(const Grid& grid, Bins x, Bins y);

// From values to colours.
struct Scale {
  double top = 1;
  bool is_signed = false;
  int decades = 0;  // below `top`; 0 is linear

  static Scale of(const Grid& grid, int decades);
  // From 0 to 1, or from -1 if signed.
  [[nodiscard]] float share(double value) const;
  bool operator==(const Scale&) const = default;
};

// Of the finite cells.
struct Histogram {
  double low = 0;
  double width = 1;  // of a bin
  std::vector<double> counts;
};

Histogram histogram_of(const Grid& grid, size_t bins);

// Four digits, or all of a whole number's; "NaN", "+Inf".
std::string number_text(double value);

}  // namespace rankscope::inspect
