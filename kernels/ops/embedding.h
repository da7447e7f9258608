#pragma once

#include <cstdint>

#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// table: float [n, hidden], the rows of ids first_id to first_id + n - 1. ids: int32 [tokens].
// y: float [tokens, hidden]. Any other id gives zeros, so the shards' outputs add up.
void embedding(const Tensor& table, int64_t first_id, const Tensor& ids, const Tensor& y);

// Adds to grad_table (fp32 [n, hidden]), in token order.
void embedding_backward(const Tensor& grad_y, int64_t first_id, const Tensor& ids,
                        const Tensor& grad_table);

}  // namespace rankscope::kernels
