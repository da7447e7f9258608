// The float64 references of an MoE layer that only tests need: a replay takes the recorded choices,
// and runs the layer one operation at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/reference/moe.h"

namespace rankscope::kernels::reference {

inline Choices top_k(const Matrix& logits, int64_t k) {
  Choices choices;
  for (int64_t token = 0; token < logits.rows; ++token) {
    const auto rank = [&](int32_t expert) {
      const double logit = logits(token, expert);
      return std::isnan(logit) ? std::pair(true, 0.0) : std::pair(false, logit);
    };
    std::vector<int32_t> experts(logits.columns);
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::stable_sort(experts, std::greater(), rank);
    experts.resize(k);
    std::ranges::sort(experts);
    choices.push_back(experts);
  }
  return choices;
}

// For each token, the lowest chosen logit minus the highest refused one; 0 if either is missing.
inline Matrix router_margins(const Matrix& logits, const Choices& choices) {
  Matrix margins(1, logits.rows);
  for (int64_t token = 0; token < logits.rows; ++token) {
    std::vector<double> differences;
    for (const int32_t chosen : choices[token]) {
      for (int32_t other = 0; other < logits.columns; ++other) {
        if (std::ranges::count(choices[token], other) > 0) continue;
        differences.push_back(logits(token, chosen) - logits(token, other));
      }
    }
    if (differences.empty()) continue;
    const bool has_nan = std::ranges::any_of(differences, [](double x) { return std::isnan(x); });
    margins(0, token) = has_nan ? NAN : std::ranges::min(differences);
  }
  return margins;
}

// The sum over the experts of count times probability sum.
inline double auxiliary_loss(const Matrix& logits, const Choices& choices) {
  const Matrix statistics = router_statistics(logits, choices);
  double sum = 0;
  for (int64_t e = 0; e < logits.columns; ++e) sum += statistics(0, e) * statistics(1, e);
  return sum;
}

// y[t] = the sum over t's experts e of weights(t, e) * experts[e] x[t]. This is a permutation, a
// grouped product and the weighted way back, without the permutation.
inline Matrix mix_experts(const Matrix& x, const Choices& choices, const Matrix& weights,
                          std::span<const Matrix> experts) {
  Matrix y(x.rows, experts.front().rows);
  for (int64_t token = 0; token < x.rows; ++token) {
    for (const int32_t expert : choices[token]) {
      for (int64_t i = 0; i < y.columns; ++i) {
        for (int64_t j = 0; j < x.columns; ++j) {
          y(token, i) += weights(token, expert) * experts[expert](i, j) * x(token, j);
        }
      }
    }
  }
  return y;
}

struct MixtureGradients {
  Matrix x, weights;
  std::vector<Matrix> experts;
};

inline MixtureGradients mix_experts_backward(const Matrix& x, const Choices& choices,
                                             const Matrix& weights, std::span<const Matrix> experts,
                                             const Matrix& grad_y) {
  MixtureGradients grad{Matrix(x.rows, x.columns), Matrix(weights.rows, weights.columns),
                        std::vector(experts.size(), Matrix(grad_y.columns, x.columns))};
  for (int64_t token = 0; token < x.rows; ++token) {
    for (const int32_t expert : choices[token]) {
      const double weight = weights(token, expert);
      for (int64_t i = 0; i < grad_y.columns; ++i) {
        for (int64_t j = 0; j < x.columns; ++j) {
          grad.x(token, j) += grad_y(token, i) * weight * experts[expert](i, j);
          grad.weights(token, expert) += grad_y(token, i) * experts[expert](i, j) * x(token, j);
          grad.experts[expert](i, j) += grad_y(token, i) * weight * x(token, j);
        }
      }
    }
  }
  return grad;
}

}  // namespace rankscope::kernels::reference
