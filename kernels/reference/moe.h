#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/reference/matrix.h"

namespace rankscope::kernels::reference {

// Each token's experts, rising. Padding has none.
using Choices = std::vector<std::vector<int32_t>>;

Choices top_k(const Matrix& logits, int64_t k);

// For each token, the lowest chosen logit minus the highest refused one; 0 if either is missing.
Matrix router_margins(const Matrix& logits, const Choices& choices);

// [tokens, experts]. With `normalise` the softmax spans the chosen experts, otherwise all.
Matrix router_weights(const Matrix& logits, const Choices& choices, bool normalise);
Matrix router_weights_backward(const Matrix& logits, const Choices& choices, bool normalise,
                               const Matrix& grad_weights);

// [2, experts]: the tokens that chose each expert, and the sum of its probability.
Matrix router_statistics(const Matrix& logits, const Choices& choices);

// The sum over the experts of count times probability sum, and its gradient at fixed counts.
double auxiliary_loss(const Matrix& logits, const Choices& choices);
Matrix auxiliary_loss_backward(const Matrix& logits, const Choices& choices);

// y[t] = the sum over t's experts e of weights(t, e) * experts[e] x[t]. This is a permutation, a
// grouped product and the weighted way back, without the permutation.
Matrix mix_experts(const Matrix& x, const Choices& choices, const Matrix& weights,
                   std::span<const Matrix> experts);

struct MixtureGradients {
  Matrix x, weights;
  std::vector<Matrix> experts;
};

MixtureGradients mix_experts_backward(const Matrix& x, const Choices& choices,
                                      const Matrix& weights, std::span<const Matrix> experts,
                                      const Matrix& grad_y);

}  // namespace rankscope::kernels::reference
