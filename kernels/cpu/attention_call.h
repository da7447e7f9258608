#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/rows.h"
#include "kernels/ops/attention.h"

// What the two attention back ends share.

namespace rankscope::kernels::cpu {

// Hands out a task's arrays. Without memory, it only measures them.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  float* take(int64_t floats) {
    float* array = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up(floats, 16);
    return array;
  }
  [[nodiscard]] int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// The inputs of one call.
struct AttentionCall {
  AttentionCall(const Tensor& queries, const Tensor& keys, const Tensor& values,
                const AttentionOptions& options);

  [[nodiscard]] RowSpan head_of(int64_t row, int64_t head) const {
    return {row, head * head_size, head_size};
  }

  // Copies one head of `count` rows to `to`, with a row every `stride` floats and zeros between.
  void pack(const FloatRows& from, int64_t first_row, int64_t count, int64_t head, float* to,
            int64_t stride) const;

  // Writes the results for the rows that no segment computes.
  void clear_idle_rows(const Tensor& out, const Tensor& lse) const;
  void clear_idle_rows(const AttentionGradients& gradients, Write write) const;

  CpuDevice& device;
  const Routines& simd;
  FloatRows q, k, v;
  int64_t head_size, heads, kv_heads;
  int64_t group;  // query heads for each key head
  float scale;
  // Those with both queries and keys, the most costly first, so that threads finish together.
  std::vector<AttentionSegment> segments;
  int64_t most_queries = 0;
  int64_t most_keys = 0;
};

// The other arguments of a backward call.
struct AttentionBackwardCall {
  FloatRows out, grad_out;
  const Tensor& lse;
  FloatRows grad_q, grad_k, grad_v;
  Write write;

  AttentionBackwardCall(const Tensor& output, const Tensor& log_sum_exp, const Tensor& grad_output,
                        const AttentionGradients& gradients, Write mode)
      : out(output),
        grad_out(grad_output),
        lse(log_sum_exp),
        grad_q(gradients.q),
        grad_k(gradients.k),
        grad_v(gradients.v),
        write(mode) {}
};

}  // namespace rankscope::kernels::cpu
