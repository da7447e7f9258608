// The part of a fingerprint that adds up over pieces.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "formats/trace/trace.pb.h"

namespace rankscope::analysis {

// Values are divided by the tensor's `scale`, so that they do not depend on the layout.
struct Sketch {
  std::vector<double> lanes;
  std::vector<double> row_profile;
  std::vector<double> column_profile;

  Sketch() = default;
  explicit Sketch(const trace::Tensor& tensor);

  void add(const Sketch& other, double factor = 1);
};

Sketch operator-(Sketch a, const Sketch& b);

// Estimates the inner product of the tensors.
double dot(const Sketch& a, const Sketch& b);
inline double squared_norm(const Sketch& sketch) { return dot(sketch, sketch); }

double scale_of(const trace::Tensor& tensor);

}  // namespace rankscope::analysis
