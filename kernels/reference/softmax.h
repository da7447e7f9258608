#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace rankscope::kernels::reference {

// Of at least one value.
inline double log_sum_exp(std::span<const double> x) {
  const double largest = *std::ranges::max_element(x);
  double sum = 0;
  for (const double value : x) sum += std::exp(value - largest);
  return largest + std::log(sum);
}

inline std::vector<double> softmax(std::span<const double> x) {
  const double lse = log_sum_exp(x);
  std::vector<double> p(x.size());
  for (size_t i = 0; i < p.size(); ++i) p[i] = std::exp(x[i] - lse);
  return p;
}

inline std::vector<double> softmax_backward(std::span<const double> p,
                                            std::span<const double> grad_p) {
  double mean = 0;
  for (size_t i = 0; i < p.size(); ++i) mean += p[i] * grad_p[i];
  std::vector<double> grad(p.size());
  for (size_t i = 0; i < p.size(); ++i) grad[i] = p[i] * (grad_p[i] - mean);
  return grad;
}

}  // namespace rankscope::kernels::reference
