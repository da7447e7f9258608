#include "kernels/reference/loss.h"

#include "kernels/reference/softmax.h"

namespace rankscope::kernels::reference {

Matrix cross_entropy(const Matrix& logits, std::span<const int32_t> labels, const Matrix& mask) {
  Matrix losses(1, logits.rows);
  for (int64_t token = 0; token < logits.rows; ++token) {
    const double lse = log_sum_exp(logits.row(token));
    // Multiplying by 0 keeps a NaN, as a mask does.
    const double loss = labels[token] < 0 ? 0 * lse : lse - logits(token, labels[token]);
    losses(0, token) = mask(0, token) * loss;
  }
  return losses;
}

Matrix cross_entropy_backward(const Matrix& logits, std::span<const int32_t> labels,
                              const Matrix& mask) {
  Matrix grad(logits.rows, logits.columns);
  for (int64_t token = 0; token < logits.rows; ++token) {
    const std::vector<double> p = softmax(logits.row(token));
    const double weight = mask(0, token) * (labels[token] < 0 ? 0 : 1);
    for (int64_t id = 0; id < logits.columns; ++id) {
      grad(token, id) = weight * (p[id] - (id == labels[token] ? 1 : 0));
    }
  }
  return grad;
}

}  // namespace rankscope::kernels::reference
