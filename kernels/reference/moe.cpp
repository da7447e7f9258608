#include "kernels/reference/moe.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/reference/softmax.h"

namespace rankscope::kernels::reference {
namespace {

std::vector<int32_t> all_experts(const Matrix& logits) {
  std::vector<int32_t> experts(logits.columns);
  std::iota(experts.begin(), experts.end(), 0);
  return experts;
}

bool contains(const std::vector<int32_t>& experts, int32_t expert) {
  return std::ranges::find(experts, expert) != experts.end();
}

std::vector<double> pick(std::span<const double> row, const std::vector<int32_t>& experts) {
  std::vector<double> picked(experts.size());
  for (size_t i = 0; i < picked.size(); ++i) picked[i] = row[experts[i]];
  return picked;
}

}  // namespace

Choices top_k(const Matrix& logits, int64_t k) {
  Choices choices;
  for (int64_t token = 0; token < logits.rows; ++token) {
    const auto rank = [&](int32_t expert) {
      const double logit = logits(token, expert);
      return std::isnan(logit) ? std::pair(true, 0.0) : std::pair(false, logit);
    };
    std::vector<int32_t> experts = all_experts(logits);
    std::ranges::stable_sort(experts, std::greater(), rank);
    experts.resize(k);
    std::ranges::sort(experts);
    choices.push_back(experts);
  }
  return choices;
}

Matrix router_margins(const Matrix& logits, const Choices& choices) {
  Matrix margins(1, logits.rows);
  for (int64_t token = 0; token < logits.rows; ++token) {
    std::vector<double> differences;
    for (const int32_t chosen : choices[token]) {
      for (const int32_t other : all_experts(logits)) {
        if (contains(choices[token], other)) continue;
        differences.push_back(logits(token, chosen) - logits(token, other));
      }
    }
    if (differences.empty()) continue;
    const bool has_nan = std::ranges::any_of(differences, [](double x) { return std::isnan(x); });
    margins(0, token) = has_nan ? NAN : std::ranges::min(differences);
  }
  return margins;
}

Matrix router_weights(const Matrix& logits, const Choices& choices, bool normalise) {
  Matrix weights(logits.rows, logits.columns);
  for (int64_t token = 0; token < logits.rows; ++token) {
    if (choices[token].empty()) continue;
    const double lse =
        log_sum_exp(pick(logits.row(token), normalise ? choices[token] : all_experts(logits)));
    for (const int32_t expert : choices[token]) {
      weights(token, expert) = std::exp(logits(token, expert) - lse);
    }
  }
  return weights;
}

Matrix router_weights_backward(const Matrix& logits, const Choices& choices, bool normalise,
                               const Matrix& grad_weights) {
  Matrix grad(logits.rows, logits.columns);
  for (int64_t token = 0; token < logits.rows; ++token) {
    if (choices[token].empty()) continue;
    const std::vector<int32_t> experts = normalise ? choices[token] : all_experts(logits);
    std::vector<double> grad_p = pick(grad_weights.row(token), experts);
    for (size_t i = 0; i < experts.size(); ++i) {
      if (!contains(choices[token], experts[i])) grad_p[i] = 0;
    }
    const auto result = softmax_backward(softmax(pick(logits.row(token), experts)), grad_p);
    for (size_t i = 0; i < experts.size(); ++i) grad(token, experts[i]) = result[i];
  }
  return grad;
}

Matrix router_statistics(const Matrix& logits, const Choices& choices) {
  Matrix statistics(2, logits.columns);
  for (int64_t token = 0; token < logits.rows; ++token) {
    if (choices[token].empty()) continue;
    for (const int32_t expert : choices[token]) ++statistics(0, expert);
    const std::vector<double> p = softmax(logits.row(token));
    for (int64_t expert = 0; expert < logits.columns; ++expert) statistics(1, expert) += p[expert];
  }
  return statistics;
}

double auxiliary_loss(const Matrix& logits, const Choices& choices) {
  const Matrix statistics = router_statistics(logits, choices);
  double sum = 0;
  for (int64_t e = 0; e < logits.columns; ++e) sum += statistics(0, e) * statistics(1, e);
  return sum;
}

Matrix auxiliary_loss_backward(const Matrix& logits, const Choices& choices) {
  const Matrix statistics = router_statistics(logits, choices);
  Matrix grad(logits.rows, logits.columns);
  for (int64_t token = 0; token < logits.rows; ++token) {
    if (choices[token].empty()) continue;
    const auto result = softmax_backward(softmax(logits.row(token)), statistics.row(0));
    std::ranges::copy(result, &grad(token, 0));
  }
  return grad;
}

Matrix mix_experts(const Matrix& x, const Choices& choices, const Matrix& weights,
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

MixtureGradients mix_experts_backward(const Matrix& x, const Choices& choices,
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
