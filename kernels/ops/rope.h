#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// fp32 [positions, 2n] for n frequencies (radians per position): the cosines, then the sines.
// Angles are rounded to fp32 first, as in Megatron and Hugging Face. Build it once.
Tensor rope_table(Device& device, std::span<const float> frequencies, int64_t positions);

// Where a rank's rows lie in their sequences. Sequence b owns the local rows from
// cu_seqlens_padded[b] / cp_size up to the next boundary: its chunks cp_rank and
// 2 cp_size - 1 - cp_rank, of 2 cp_size.
struct RopeLayout {
  std::span<const int32_t> cu_seqlens_padded;  // global, on the host
  int cp_size = 1;
  int cp_rank = 0;
  int64_t head_size = 0;

  // The position of a sequence's `row`th local row, of `rows`.
  [[nodiscard]] constexpr int64_t position(int64_t row, int64_t rows) const {
    if (cp_size == 1) return row;
    return row < rows / 2 ? cp_rank * rows / 2 + row
                          : cp_size * rows - (cp_rank + 1) * rows / 2 + row - rows / 2;
  }
};

// Rotates element i of each head with element i + n; elements from 2n on are copied.
// x, y: float [rows, heads * head_size]; y may be x. Rows of no sequence are copied.
//
// Like TransformerEngine's kernel, it follows boundaries that do not describe the batch, so that
// such a bug can be reproduced. It refuses only those that fall, pass the last row or need a
// position beyond the table. The planned CUDA launch is shown before that check.
void rope(const Tensor& x, const Tensor& table, const RopeLayout& layout, const Tensor& y);
void rope_backward(const Tensor& grad_y, const Tensor& table, const RopeLayout& layout,
                   const Tensor& grad_x);

}  // namespace rankscope::kernels
