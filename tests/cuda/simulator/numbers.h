#pragma once

#include <cstddef>
#include <cstdint>

#include "formats/base/floats.h"
#include "kernels/core/dtype.h"
#include "kernels/fingerprint/element.h"

namespace rankscope::simulator {

using kernels::DType;

inline double read_number(DType dtype, const void* all, int64_t index) {
  return kernels::load_element(dtype, static_cast<const std::byte*>(all) + index * size_of(dtype))
      .value;
}

// Floats only.
inline void write_number(DType dtype, void* all, int64_t index, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::f64) {
    static_cast<double*>(all)[index] = value;
  } else if (dtype == DType::f32) {
    static_cast<float*>(all)[index] = single;
  } else {
    static_cast<uint16_t*>(all)[index] =
        dtype == DType::bf16 ? rankscope::to_bf16(single) : rankscope::to_f16(single);
  }
}

}  // namespace rankscope::simulator
