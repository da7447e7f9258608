#include "runtime/parallel/placement.h"

#include <algorithm>

namespace rankscope::runtime {

std::vector<int64_t> Axis::global_indices() const {
  std::vector<int64_t> result = indices;
  for (const auto [start, length] : ranges) {
    for (int64_t i = 0; i < length; ++i) result.push_back(start < 0 ? start : start + i);
  }
  return result;
}

std::vector<int64_t> global_indices(const AxisRef& axis) {
  return axis ? axis->global_indices() : std::vector<int64_t>{0};
}

AxisRef ranged_axis(int32_t role, int64_t extent, const std::vector<RankscopeRange>& ranges) {
  Axis axis{.role = role, .extent = extent};
  for (const RankscopeRange& range : ranges) {
    if (range.length == 0) continue;
    axis.size += range.length;
    RankscopeRange* last = axis.ranges.empty() ? nullptr : &axis.ranges.back();
    const bool continues =
        last != nullptr &&
        range.start == (last->start < 0 ? last->start : last->start + last->length);
    if (continues) {
      last->length += range.length;
    } else {
      axis.ranges.push_back(range);
    }
  }
  return std::make_shared<const Axis>(std::move(axis));
}

AxisRef indexed_axis(int32_t role, int64_t extent, std::vector<int64_t> indices) {
  const auto size = static_cast<int64_t>(indices.size());
  return std::make_shared<const Axis>(
      Axis{.role = role, .size = size, .extent = extent, .indices = std::move(indices)});
}

AxisRef whole_axis(int32_t role, int64_t extent) {
  return ranged_axis(role, extent, {{0, extent}});
}

AxisRef column_share(int64_t extent, int64_t first, int64_t count) {
  const int64_t real = std::clamp<int64_t>(extent - first, 0, count);
  return ranged_axis(RANKSCOPE_AXIS_COLUMN, extent,
                     {{first, real}, {RANKSCOPE_PADDING, count - real}});
}

AxisRef slice_axis(const Axis& axis, Share share) {
  std::vector<RankscopeRange> ranges;
  int64_t local = 0;
  for (const auto [start, length] : axis.ranges) {
    const int64_t begin = std::max(local, share.start);
    const int64_t end = std::min(local + length, share.start + share.length);
    if (begin < end) ranges.push_back({start < 0 ? start : start + begin - local, end - begin});
    local += length;
  }
  return ranged_axis(axis.role, axis.extent, ranges);
}

AxisRef with_role(const Axis& axis, int32_t role) {
  Axis copy = axis;
  copy.role = role;
  return std::make_shared<const Axis>(std::move(copy));
}

}  // namespace rankscope::runtime
