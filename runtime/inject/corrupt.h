// Changes to a tensor's values, in place. Apart from nan-padding, they spare padding, so they leave
// a tensor without real elements as it is.
#pragma once

#include <span>

#include "kernels/core/tensor.h"
#include "runtime/inject/injection.h"
#include "runtime/parallel/placement.h"

namespace rankscope::runtime {

// Does nothing for a fault that is not in the values. Only swap-rows takes integers. `fresh` is the
// byte that newly allocated memory holds.
void corrupt(const Injection& injection, const kernels::Tensor& tensor, const Placement& placement,
             std::byte fresh);

// Moves each value by about half of the dtype's epsilon, in a way that depends only on the key and
// its global coordinates.
void nudge(std::span<float> values, const Placement& placement, kernels::DType dtype, uint64_t key);

}  // namespace rankscope::runtime
