#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "formats/trace/trace.pb.h"

namespace rankscope::trace {

// Far above any real axis, and a bound on what a damaged record can make us allocate.
inline constexpr uint64_t max_axis_size = uint64_t{1} << 28;

// The global index of each local one, or -1 for padding. Of a damaged axis, there may be too few.
inline std::vector<int64_t> indices_of(const Axis& axis) {
  const uint64_t size = std::min(axis.size(), max_axis_size);
  std::vector<int64_t> indices(axis.indices().begin(), axis.indices().end());
  const auto append = [&](int64_t start, uint64_t length) {
    for (uint64_t i = 0; i < length && indices.size() < size; ++i) {
      indices.push_back(start < 0 ? -1 : static_cast<int64_t>(start + i));
    }
  };
  for (int i = 0; i + 1 < axis.ranges_size(); i += 2) append(axis.ranges(i), axis.ranges(i + 1));
  if (axis.ranges().empty() && axis.indices().empty()) append(0, size);
  return indices;
}

}  // namespace rankscope::trace
