#pragma once

#include <cstdint>
#include <span>

#include "kernels/reference/matrix.h"

namespace rankscope::kernels::reference {

// `logits` has a column for each id of the real vocabulary, and `mask` one for each token. A
// negative label is ignored; the others are in the vocabulary. Returns the tokens' masked losses.
Matrix cross_entropy(const Matrix& logits, std::span<const int32_t> labels, const Matrix& mask);

// The gradient of their sum.
Matrix cross_entropy_backward(const Matrix& logits, std::span<const int32_t> labels,
                              const Matrix& mask);

}  // namespace rankscope::kernels::reference
