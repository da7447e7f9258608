#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_geometry.h"
#include "kernels/ops/kernel_table.h"

// The launches that the kernels would make on a CUDA target; cuda_geometry.h describes them. Each
// function shows its plans to the device's observer, and does nothing without a planned target.

namespace rankscope::kernels {

// An empty grid is no launch.
void plan_launch(const Contract& call, const LaunchPlan& plan);

void plan_elementwise(const Contract& call, const Tensor& tensor);
void plan_column_sums(const Contract& call, int64_t rows, int64_t columns);
// Of at least one product.
void plan_products(const Contract& call, std::span<const Product> products);
void plan_rope(const Contract& call, const Tensor& x, const Tensor& table,
               const RopeLayout& layout);
void plan_attention(const Contract& call, const AttentionProblem& problem,
                    const AttentionOptions& options, bool backward);

}  // namespace rankscope::kernels
