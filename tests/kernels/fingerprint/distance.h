#pragma once

#include <cmath>
#include <cstddef>

namespace rankscope::kernels {

template <typename Values>
double distance(const Values& a, const Values& b) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) squares += std::pow(double{a[i]} - b[i], 2);
  return std::sqrt(squares);
}

}  // namespace rankscope::kernels
