// How one rank's piece of a tensor relates to the whole.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "rankscope/rankscope.h"
#include "runtime/parallel/layout.h"

namespace rankscope::runtime {

// Maps local indices to global ones, by ranges or one by one.
struct Axis {
  int32_t role = RANKSCOPE_AXIS_COLUMN;
  int64_t size = 0;
  int64_t extent = 0;
  std::vector<RankscopeRange> ranges;
  std::vector<int64_t> indices;

  // One for each local index; RANKSCOPE_PADDING for padding.
  [[nodiscard]] std::vector<int64_t> global_indices() const;
};

// Axes are built once for a parameter or a microbatch, and shared by all tensors that have them.
using AxisRef = std::shared_ptr<const Axis>;

// Of an axis that may be absent, which then has the one index 0.
std::vector<int64_t> global_indices(const AxisRef& axis);

AxisRef ranged_axis(int32_t role, int64_t extent, const std::vector<RankscopeRange>& ranges);
AxisRef indexed_axis(int32_t role, int64_t extent, std::vector<int64_t> indices);
AxisRef whole_axis(int32_t role, int64_t extent);
// `count` consecutive columns of `extent`. Those beyond the extent are padding.
AxisRef column_share(int64_t extent, int64_t first, int64_t count);
// Part of a ranged axis.
AxisRef slice_axis(const Axis& axis, Share share);
AxisRef with_role(const Axis& axis, int32_t role);

// A tensor without `rows` has one row, and one without `columns` has one column.
struct Placement {
  AxisRef rows;
  AxisRef columns;
  Group replicated_over = Group::self;
  Group partial_over = Group::self;

  [[nodiscard]] int64_t row_count() const { return rows ? rows->size : 1; }
  [[nodiscard]] int64_t column_count() const { return columns ? columns->size : 1; }
};

}  // namespace rankscope::runtime
