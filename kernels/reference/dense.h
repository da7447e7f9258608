#pragma once

#include <cstdint>
#include <span>

#include "kernels/reference/matrix.h"

namespace rankscope::kernels::reference {

Matrix add(const Matrix& a, const Matrix& b);
Matrix scale(const Matrix& x, double factor);

// An index outside x gives zeros. With ids for indices, this is the embedding.
Matrix gather_rows(const Matrix& x, std::span<const int32_t> indices);
Matrix gather_rows_backward(const Matrix& grad_y, std::span<const int32_t> indices, int64_t rows);

Matrix swiglu(const Matrix& gate_up);
Matrix swiglu_backward(const Matrix& gate_up, const Matrix& grad_y);

struct Gradients {
  Matrix x, weight, bias;
};

Matrix rms_norm(const Matrix& x, const Matrix& weight, double epsilon);
Gradients rms_norm_backward(const Matrix& x, const Matrix& weight, double epsilon,
                            const Matrix& grad_y);

// The bias may be empty.
Matrix linear(const Matrix& x, const Matrix& weight, const Matrix& bias);
Gradients linear_backward(const Matrix& x, const Matrix& weight, const Matrix& grad_y);

double sum_of_squares(const Matrix& x);

struct AdamW {
  double lr, beta1, beta2, epsilon, weight_decay;
};

// Advances the moments, and returns what is added to the weight. `step` counts from 1.
Matrix adamw_update(const AdamW& adamw, int64_t step, const Matrix& grad, const Matrix& weight,
                    Matrix& first_moment, Matrix& second_moment);

// `logits` has a column for each id of the real vocabulary, and `mask` one for each token. A
// negative label is ignored; the others are in the vocabulary. Returns the tokens' masked losses.
Matrix cross_entropy(const Matrix& logits, std::span<const int32_t> labels, const Matrix& mask);

// The gradient of their sum.
Matrix cross_entropy_backward(const Matrix& logits, std::span<const int32_t> labels,
                              const Matrix& mask);

}  // namespace rankscope::kernels::reference
