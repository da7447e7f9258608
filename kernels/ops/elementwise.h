#pragma once

#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// Floats of one shape. The output may be the same view as an input.
void add(const Tensor& a, const Tensor& b, const Tensor& sum);
void scale(const Tensor& x, float factor, const Tensor& y);
// Rounds to nearest even; what is too large for fp16 becomes Inf.
void cast(const Tensor& x, const Tensor& y);

// y[i] = x[indices[i]], for any one dtype. indices: int32 [rows of y]. An index outside x, such as
// -1, gives a row of zeros.
void gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y);
// y[indices[i]] = x[i], for any one dtype. indices: int32 [rows of x], distinct. An index outside y
// is skipped, and rows of y that no index names keep their values.
void scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y);

// y = silu(gate) * up. gate_up: float [rows, 2n], gate first. y: float [rows, n].
void swiglu(const Tensor& gate_up, const Tensor& y);
void swiglu_backward(const Tensor& gate_up, const Tensor& grad_y, const Tensor& grad_gate_up);

}  // namespace rankscope::kernels
