#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/tensor.h"

// Vocabulary-parallel cross-entropy, in phases around the caller's all-reduces:
//
//   cross_entropy_local(logits, labels, shard, max, sums);
//   if (tp > 1) {
//     global_max = all_reduce(max, MAX);
//     cross_entropy_rescale(max, global_max, sums);
//     all_reduce(sums, SUM);
//     max = global_max;
//   }
//   cross_entropy_loss(max, sums, labels, mask, token_losses, totals);
//   all_reduce(totals, SUM) over CP and DP, and only then divide.
//
// logits: float [tokens, n]. labels: int32 [tokens]; a negative one is ignored, and the caller
// checks that the others are in the vocabulary. mask: fp32 [tokens], optional. max: fp32 [tokens].
// sums: fp32 [tokens, 2], holding the sum of exp(logit - max) and the label's logit.
//
// A token's weight is its mask, or 0 if it is ignored. Weights multiply, so a NaN in a token of
// weight 0 stays a NaN.

namespace rankscope::kernels {

// Column c holds id first_id + c. Ids from vocab_size on are padding: never read, zero gradient.
struct VocabularyShard {
  int64_t first_id = 0;
  int64_t vocab_size = 0;

  [[nodiscard]] int64_t real_columns(const Tensor& logits) const {
    return std::clamp<int64_t>(vocab_size - first_id, 0, logits.columns());
  }
};

void cross_entropy_local(const Tensor& logits, const Tensor& labels, VocabularyShard shard,
                         const Tensor& max, const Tensor& sums);

void cross_entropy_rescale(const Tensor& local_max, const Tensor& global_max, const Tensor& sums);

// token_losses: fp32 [tokens], times the weights. totals: fp32 [2], their sum and the weights' sum.
void cross_entropy_loss(const Tensor& max, const Tensor& sums, const Tensor& labels,
                        const Tensor& mask, const Tensor& token_losses, const Tensor& totals);

// The gradient of factor * totals[0]. grad_logits may be logits.
void cross_entropy_backward(const Tensor& logits, const Tensor& labels, const Tensor& mask,
                            VocabularyShard shard, const Tensor& max, const Tensor& sums,
                            float factor, const Tensor& grad_logits);

}  // namespace rankscope::kernels
