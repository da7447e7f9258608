#pragma once

#include <cstdint>
#include <vector>

#include "kernels/reference/matrix.h"

namespace rankscope::kernels::reference {

// Each token's experts, rising. Padding has none.
using Choices = std::vector<std::vector<int32_t>>;

// [tokens, experts]. With `normalise` the softmax spans the chosen experts, otherwise all.
Matrix router_weights(const Matrix& logits, const Choices& choices, bool normalise);
Matrix router_weights_backward(const Matrix& logits, const Choices& choices, bool normalise,
                               const Matrix& grad_weights);

// [2, experts]: the tokens that chose each expert, and the sum of its probability.
Matrix router_statistics(const Matrix& logits, const Choices& choices);

// The gradient, at fixed counts, of the sum over the experts of count times probability sum.
Matrix auxiliary_loss_backward(const Matrix& logits, const Choices& choices);

}  // namespace rankscope::kernels::reference
