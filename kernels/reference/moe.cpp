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

}  // namespace rankscope::kernels::reference
