#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/contract.h"
#include "kernels/core/launch.h"
#include "kernels/ops/kernel_table.h"

// The launches that the kernels would make on a CUDA target; cuda_geometry.h describes them. Each
// function shows its plans to the device's observer, and does nothing without a planned target.

namespace rankscope::kernels {

void plan_elementwise(const Contract& call, const Tensor& tensor);
void plan_rows(const Contract& call, int64_t rows, int64_t columns);
void plan_batched_rows(const Contract& call, int64_t rows, int64_t columns);
void plan_stretches(const Contract& call, const Tensor& tensor);
void plan_norm_backward(const Contract& call, int64_t rows, int64_t columns);
void plan_narrow_rows(const Contract& call, int64_t rows, int64_t shared_floats);
void plan_column_sums(const Contract& call, int64_t rows, int64_t columns);
void plan_embedding_backward(const Contract& call, int64_t columns);
void plan_heads(const Contract& call, int64_t count);
void plan_single_block(const Contract& call, std::string_view kernel);
void plan_products(const Contract& call, std::span<const Product> products);
void plan_rope(const Contract& call, const Tensor& x, const Tensor& table,
               const RopeLayout& layout);
void plan_attention(const Contract& call, const AttentionProblem& problem,
                    const AttentionOptions& options, bool backward);

}  // namespace rankscope::kernels
