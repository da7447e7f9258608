#pragma once

#include <cstdint>
#include <span>

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::recorder {

// Strided elements in host memory. Of the axes, only sizes and strides matter.
struct Elements {
  const void* data = nullptr;
  size_t width = 0;  // in bytes
  std::span<const kernels::PlacedAxis> axes;

  [[nodiscard]] uint64_t count() const;
};

// Copies `count` elements, from number `first` in row-major order, as byte planes: byte 0 of each
// element, then byte 1, and so on.
void gather_planes(const Elements& elements, uint64_t first, size_t count, uint8_t* target);

}  // namespace rankscope::recorder
