// A dense matrix, and checks on fingerprints, shared by the fingerprint's tests.
#pragma once

#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "kernels/fingerprint/fingerprint.h"
#include "tests/kernels/fingerprint/distance.h"

namespace rankscope::kernels {

struct Matrix {
  int64_t rows;
  int64_t columns;
  std::vector<float> values;

  static Matrix random(int64_t rows, int64_t columns, std::mt19937_64& engine) {
    Matrix matrix{rows, columns, std::vector<float>(rows * columns)};
    std::normal_distribution<float> normal;
    for (float& value : matrix.values) value = normal(engine);
    return matrix;
  }

  float& at(int64_t row, int64_t column) { return values[row * columns + column]; }

  [[nodiscard]] std::array<PlacedAxis, 2> axes() const {
    return {PlacedAxis{AxisRole::row, rows, columns}, PlacedAxis{AxisRole::column, columns, 1}};
  }

  [[nodiscard]] Fingerprint print(std::span<float> projections = {}) const {
    return fingerprint({values.data(), DType::f32, axes()}, projections);
  }
};

}  // namespace rankscope::kernels
