#pragma once

#include <cstdint>
#include <span>
#include <vector>

// The references state each kernel's mathematics in float64, with plain loops. They share no code
// with the kernels, know nothing of shards or tiles, and expect shapes that agree.

namespace rankscope::kernels::reference {

// Row-major. A vector is one row.
struct Matrix {
  Matrix() = default;
  Matrix(int64_t row_count, int64_t column_count, double value = 0)
      : rows(row_count), columns(column_count), values(row_count * column_count, value) {}

  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }
  [[nodiscard]] std::span<const double> row(int64_t index) const {
    return std::span(values).subspan(index * columns, columns);
  }

  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<double> values;
};

}  // namespace rankscope::kernels::reference
