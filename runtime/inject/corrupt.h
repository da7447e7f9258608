#pragma once

#include "kernels/tensor.h"
#include "runtime/inject/injection.h"
#include "runtime/parallel/placement.h"

namespace rankscope::runtime {

// Applies a fault to a float tensor in place. A fault in one element never lands on padding, so it
// leaves a tensor without real elements as it is.
void corrupt(const Injection& injection, const kernels::Tensor& tensor, const Placement& placement);

}  // namespace rankscope::runtime
