#include <algorithm>

#include "kernels/fingerprint/fingerprint.h"
#include "kernels/fingerprint/traversal.h"

namespace rankscope::kernels {
namespace {

// Leaves room to multiply a row or column number by a count of bands.
constexpr int64_t largest_extent = int64_t{1} << 48;
constexpr int64_t most_copies = int64_t{1} << (63 - token_position_bits - token_sample_bits);

// One past the highest global index that the axis may name.
int64_t index_limit(const PlacedAxis& axis) {
  switch (axis.role) {
    case AxisRole::token:
      return std::numeric_limits<int64_t>::max();
    case AxisRole::sample:
      return int64_t{1} << token_sample_bits;
    case AxisRole::position:
      return int64_t{1} << token_position_bits;
    default:
      return extent_of(axis);
  }
}

const char* find_axis_error(const PlacedAxis& axis) {
  constexpr const char* outside = "an axis maps to indices beyond its extent";
  if (axis.role > AxisRole::unkeyed) return "an axis has an unknown role";
  if (axis.size < 0 || axis.extent < 0) return "an axis has a negative size or extent";
  if (!axis.ranges.empty() && !axis.indices.empty()) return "an axis has both ranges and indices";
  const int64_t limit = index_limit(axis);
  if (!axis.indices.empty()) {
    if (std::ssize(axis.indices) != axis.size) return "an axis has not one index for each element";
    return std::ranges::max(axis.indices) >= limit ? outside : nullptr;
  }
  if (axis.ranges.empty()) return axis.size > limit ? outside : nullptr;
  int64_t left = axis.size;
  for (const IndexRange& range : axis.ranges) {
    if (range.length < 0 || range.length > left) return "an axis's ranges exceed its size";
    if (range.start >= 0 && range.start > limit - range.length) return outside;
    left -= range.length;
  }
  return left == 0 ? nullptr : "an axis's ranges fall short of its size";
}

// Saturates just above `largest_extent`.
int64_t bounded_product(int64_t a, int64_t b) {
  return b != 0 && a > largest_extent / b ? largest_extent + 1 : a * b;
}

}  // namespace

const char* find_placement_error(const PlacedTensor& tensor) {
  if (size_of(tensor.dtype) == 0) return "the dtype is unknown";
  if (tensor.axes.size() > max_axes) return "the tensor has more than 8 axes";
  std::array<int, 6> roles{};
  int64_t elements = 1;
  int64_t columns = 1;
  int64_t plain_rows = 1;
  for (const PlacedAxis& axis : tensor.axes) {
    if (const char* error = find_axis_error(axis)) return error;
    ++roles[static_cast<size_t>(axis.role)];
    elements = bounded_product(elements, axis.size);
    if (is_token_role(axis.role)) continue;
    int64_t& extent = axis.role == AxisRole::column ? columns : plain_rows;
    extent = bounded_product(extent, std::max<int64_t>(extent_of(axis), 1));
  }
  if (std::max({elements, columns, plain_rows}) > largest_extent) return "the tensor is too large";
  const int tokens = roles[static_cast<size_t>(AxisRole::token)];
  const int samples = roles[static_cast<size_t>(AxisRole::sample)];
  const int positions = roles[static_cast<size_t>(AxisRole::position)];
  if (tokens + samples > 1 || tokens + positions > 1) return "two axes give a token's key";
  if (tokens + samples + positions > 0 && plain_rows > most_copies) {
    return "the row axes beside the token axes span more than 2048 copies";
  }
  return elements > 0 && tensor.data == nullptr ? "the data pointer is null" : nullptr;
}

int64_t count_rows(const PlacedTensor& tensor) {
  int64_t rows = 1;
  for (const PlacedAxis& axis : tensor.axes) {
    if (axis.role != AxisRole::column) rows *= axis.size;
  }
  return rows;
}

}  // namespace rankscope::kernels
