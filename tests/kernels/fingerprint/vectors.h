#pragma once

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <fstream>
#include <string>
#include <vector>

#include "kernels/fingerprint/fingerprint.h"
#include "tests/kernels/fingerprint/distance.h"

namespace rankscope::kernels {

// `compute` takes fp32 values and their axes.
template <class Compute>
void check_test_vectors(const char* path, const Compute& compute) {
  std::ifstream file(path);
  int cases = 0;
  for (std::string role; file >> role; ++cases) {
    IndexRange ranges[2];
    PlacedAxis axes[2];
    for (size_t i = 0; i < 2; ++i) {
      file >> axes[i].extent >> ranges[i].start >> ranges[i].length;
      axes[i].ranges = {&ranges[i], 1};
      axes[i].size = ranges[i].length;
    }
    axes[0].role = role == "token" ? AxisRole::token : AxisRole::row;
    axes[0].stride = axes[1].size;
    axes[1].stride = 1;
    Fingerprint expected;
    file >> expected.hash;
    for (double& value : expected.sketch) file >> value;
    for (double& value : expected.row_profile) file >> value;
    for (double& value : expected.column_profile) file >> value;
    std::vector<float> values;
    for (int64_t i = 0; i < axes[0].size; ++i) {
      for (int64_t j = 0; j < axes[1].size; ++j) {
        values.push_back(static_cast<float>((i * 31 + j * 17 + 3) % 201 - 100) / 8);
      }
    }
    const Fingerprint actual = compute(values, axes);
    const double rounding = 4 * FLT_EPSILON * std::sqrt(actual.sum_of_squares);
    EXPECT_EQ(actual.hash, expected.hash);
    EXPECT_LE(distance(actual.sketch, expected.sketch), rounding);
    EXPECT_LE(distance(actual.row_profile, expected.row_profile), rounding);
    EXPECT_LE(distance(actual.column_profile, expected.column_profile), rounding);
  }
  EXPECT_EQ(cases, 3);
}

}  // namespace rankscope::kernels
