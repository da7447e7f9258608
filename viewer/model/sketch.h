// The part of a fingerprint that adds up over pieces.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/trace/trace.pb.h"

namespace rankscope::analysis {

// Values are divided by the tensor's `scale`, so that they do not depend on the layout.
struct Sketch {
  std::vector<double> lanes;
  std::vector<double> row_profile;
  std::vector<double> column_profile;

  Sketch() = default;
  // The profiles only say where two tensors differ, and take most of the time to add up.
  explicit Sketch(const trace::Tensor& tensor, bool with_profiles = true);

  // `other` must be another object.
  void add(const Sketch& other, double factor = 1);
};

Sketch operator-(Sketch a, const Sketch& b);

// Estimates the inner product of the tensors.
double dot(const Sketch& a, const Sketch& b);
inline double squared_norm(const Sketch& sketch) { return dot(sketch, sketch); }

// `squared_norm(a - b)`, without making the difference.
double squared_distance(const Sketch& a, const Sketch& b);

double scale_of(const trace::Tensor& tensor);

}  // namespace rankscope::analysis
