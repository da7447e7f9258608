#include "recorder/api/gather.h"

#include <algorithm>
#include <array>

namespace rankscope::recorder {
namespace {

struct Dimension {
  int64_t size = 1;
  int64_t stride = 0;
};

// Innermost first. Axes that continue each other in memory are joined, which makes runs long.
struct Dimensions {
  explicit Dimensions(std::span<const kernels::PlacedAxis> axes) {
    for (size_t i = axes.size(); i-- > 0;) {
      const kernels::PlacedAxis& axis = axes[i];
      Dimension& inner = items[count - 1];
      if (axis.size == 1) continue;
      if (inner.size == 1) {
        inner = {axis.size, axis.stride};
      } else if (axis.stride == inner.size * inner.stride) {
        inner.size *= axis.size;
      } else {
        items[count++] = {axis.size, axis.stride};
      }
    }
  }

  // In elements.
  [[nodiscard]] int64_t offset_of(uint64_t index) const {
    int64_t offset = 0;
    for (size_t i = 0; i < count; ++i) {
      const auto size = static_cast<uint64_t>(items[i].size);
      offset += static_cast<int64_t>(index % size) * items[i].stride;
      index /= size;
    }
    return offset;
  }

  std::array<Dimension, kernels::max_axes> items{};
  size_t count = 1;
};

}  // namespace

uint64_t Elements::count() const {
  uint64_t product = 1;
  for (const kernels::PlacedAxis& axis : axes) product *= static_cast<uint64_t>(axis.size);
  return product;
}

void gather_planes(const Elements& elements, uint64_t first, size_t count, uint8_t* target) {
  const Dimensions dimensions(elements.axes);
  const auto width = static_cast<int64_t>(elements.width);
  const auto row = static_cast<uint64_t>(dimensions.items[0].size);
  const int64_t step = dimensions.items[0].stride * width;
  for (size_t done = 0; done < count;) {
    const uint64_t index = first + done;
    const auto run = static_cast<int64_t>(std::min<uint64_t>(count - done, row - index % row));
    const uint8_t* source =
        static_cast<const uint8_t*>(elements.data) + dimensions.offset_of(index) * width;
    for (int64_t plane = 0; plane < width; ++plane) {
      uint8_t* out = target + static_cast<size_t>(plane) * count + done;
#pragma GCC unroll 8
      for (int64_t i = 0; i < run; ++i) out[i] = source[i * step + plane];
    }
    done += static_cast<size_t>(run);
  }
}

}  // namespace rankscope::recorder
