#include "kernels/reference/dense.h"

#include <cmath>

#include "kernels/reference/softmax.h"

namespace rankscope::kernels::reference {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double root_mean_square(const Matrix& x, int64_t row, int64_t first, int64_t n, double epsilon) {
  double sum = 0;
  for (int64_t i = first; i < first + n; ++i) sum += x(row, i) * x(row, i);
  return std::sqrt(sum / static_cast<double>(n) + epsilon);
}

}  // namespace

Matrix add(const Matrix& a, const Matrix& b) {
  Matrix sum = a;
  for (size_t i = 0; i < sum.values.size(); ++i) sum.values[i] += b.values[i];
  return sum;
}

Matrix scale(const Matrix& x, double factor) {
  Matrix y = x;
  for (double& value : y.values) value *= factor;
  return y;
}

Matrix gather_rows(const Matrix& x, std::span<const int32_t> indices) {
  Matrix y(std::ssize(indices), x.columns);
  for (int64_t i = 0; i < y.rows; ++i) {
    if (indices[i] < 0 || indices[i] >= x.rows) continue;
    for (int64_t j = 0; j < y.columns; ++j) y(i, j) = x(indices[i], j);
  }
  return y;
}

Matrix gather_rows_backward(const Matrix& grad_y, std::span<const int32_t> indices, int64_t rows) {
  Matrix grad_x(rows, grad_y.columns);
  for (int64_t i = 0; i < grad_y.rows; ++i) {
    if (indices[i] < 0 || indices[i] >= rows) continue;
    for (int64_t j = 0; j < grad_y.columns; ++j) grad_x(indices[i], j) += grad_y(i, j);
  }
  return grad_x;
}

Matrix swiglu(const Matrix& gate_up) {
  const int64_t n = gate_up.columns / 2;
  Matrix y(gate_up.rows, n);
  for (int64_t i = 0; i < y.rows; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      y(i, j) = gate_up(i, j) * sigmoid(gate_up(i, j)) * gate_up(i, n + j);
    }
  }
  return y;
}

Matrix swiglu_backward(const Matrix& gate_up, const Matrix& grad_y) {
  const int64_t n = grad_y.columns;
  Matrix grad(gate_up.rows, 2 * n);
  for (int64_t i = 0; i < grad.rows; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      const double gate = gate_up(i, j);
      const double s = sigmoid(gate);
      grad(i, j) = grad_y(i, j) * gate_up(i, n + j) * (s + gate * s * (1 - s));
      grad(i, n + j) = grad_y(i, j) * gate * s;
    }
  }
  return grad;
}

Matrix rms_norm(const Matrix& x, const Matrix& weight, double epsilon) {
  const int64_t n = weight.columns;
  Matrix y(x.rows, x.columns);
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t first = 0; first < x.columns; first += n) {
      const double rms = root_mean_square(x, i, first, n, epsilon);
      for (int64_t j = 0; j < n; ++j) y(i, first + j) = x(i, first + j) / rms * weight(0, j);
    }
  }
  return y;
}

Gradients rms_norm_backward(const Matrix& x, const Matrix& weight, double epsilon,
                            const Matrix& grad_y) {
  const int64_t n = weight.columns;
  Gradients grad{.x = Matrix(x.rows, x.columns), .weight = Matrix(1, n)};
  for (int64_t i = 0; i < x.rows; ++i) {
    for (int64_t first = 0; first < x.columns; first += n) {
      const double rms = root_mean_square(x, i, first, n, epsilon);
      double grad_rms = 0;
      for (int64_t j = 0; j < n; ++j) {
        grad_rms -= grad_y(i, first + j) * weight(0, j) * x(i, first + j) / (rms * rms);
        grad.weight(0, j) += grad_y(i, first + j) * x(i, first + j) / rms;
      }
      for (int64_t j = 0; j < n; ++j) {
        grad.x(i, first + j) = grad_y(i, first + j) * weight(0, j) / rms +
                               grad_rms * x(i, first + j) / (static_cast<double>(n) * rms);
      }
    }
  }
  return grad;
}

Matrix linear(const Matrix& x, const Matrix& weight, const Matrix& bias) {
  Matrix y(x.rows, weight.rows);
  for (int64_t i = 0; i < y.rows; ++i) {
    for (int64_t j = 0; j < y.columns; ++j) {
      double sum = bias.values.empty() ? 0 : bias(0, j);
      for (int64_t k = 0; k < x.columns; ++k) sum += x(i, k) * weight(j, k);
      y(i, j) = sum;
    }
  }
  return y;
}

Gradients linear_backward(const Matrix& x, const Matrix& weight, const Matrix& grad_y) {
  Gradients grad{Matrix(x.rows, x.columns), Matrix(weight.rows, weight.columns),
                 Matrix(1, weight.rows)};
  for (int64_t i = 0; i < grad_y.rows; ++i) {
    for (int64_t j = 0; j < grad_y.columns; ++j) {
      const double g = grad_y(i, j);
      grad.bias(0, j) += g;
      for (int64_t k = 0; k < x.columns; ++k) {
        grad.x(i, k) += g * weight(j, k);
        grad.weight(j, k) += g * x(i, k);
      }
    }
  }
  return grad;
}

double sum_of_squares(const Matrix& x) {
  double sum = 0;
  for (const double value : x.values) sum += value * value;
  return sum;
}

Matrix adamw_update(const AdamW& adamw, int64_t step, const Matrix& grad, const Matrix& weight,
                    Matrix& first_moment, Matrix& second_moment) {
  Matrix update(weight.rows, weight.columns);
  for (size_t i = 0; i < update.values.size(); ++i) {
    const double g = grad.values[i];
    double& m = first_moment.values[i];
    double& v = second_moment.values[i];
    m = adamw.beta1 * m + (1 - adamw.beta1) * g;
    v = adamw.beta2 * v + (1 - adamw.beta2) * g * g;
    const double mean = m / (1 - std::pow(adamw.beta1, step));
    const double square = v / (1 - std::pow(adamw.beta2, step));
    update.values[i] = -adamw.lr * (mean / (std::sqrt(square) + adamw.epsilon) +
                                    adamw.weight_decay * weight.values[i]);
  }
  return update;
}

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
