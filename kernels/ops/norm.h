#pragma once

#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// y = x / sqrt(mean(x^2) + epsilon) * weight. x, y: float [rows, groups * n]. weight: float [n].
// Each group of n columns is normalised alone, so a weight of one head's size gives Qwen3's
// query and key norm.
void rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& y);

// Recomputes the mean squares from x. grad_weight: fp32 [n], written as `write` says.
void rms_norm_backward(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& grad_y,
                       const Tensor& grad_x, const Tensor& grad_weight, Write write);

}  // namespace rankscope::kernels
