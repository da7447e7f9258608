#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// y = x weight^T + bias. Floats: x [rows, in], weight [out, in], optional bias [out], y [rows,
// out].
void linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y);

// grad_x = grad_y weight.
void linear_backward_input(const Tensor& grad_y, const Tensor& weight, const Tensor& grad_x);

// grad_weight (fp32 [out, in]) = grad_y^T x. Optional grad_bias (fp32 [out]) = the column sums.
void linear_backward_weight(const Tensor& x, const Tensor& grad_y, const Tensor& grad_weight,
                            const Tensor& grad_bias, Write write);

// The same for experts: the first counts[0] rows use weights[0], and so on. The counts add up to
// the rows. An expert without rows has a gradient of zero.
void grouped_linear(const Tensor& x, std::span<const int64_t> counts,
                    std::span<const Tensor> weights, const Tensor& y);
void grouped_linear_backward_input(const Tensor& grad_y, std::span<const int64_t> counts,
                                   std::span<const Tensor> weights, const Tensor& grad_x);
void grouped_linear_backward_weight(const Tensor& x, const Tensor& grad_y,
                                    std::span<const int64_t> counts,
                                    std::span<const Tensor> grad_weights, Write write);

}  // namespace rankscope::kernels
