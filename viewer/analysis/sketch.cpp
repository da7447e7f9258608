#include "viewer/analysis/sketch.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rankscope::analysis {
namespace {

std::vector<double> scaled(const google::protobuf::RepeatedField<float>& values, double factor) {
  std::vector<double> result(values.size());
  std::ranges::transform(values, result.begin(), [&](float value) { return value * factor; });
  return result;
}

void add_scaled(std::vector<double>& to, const std::vector<double>& from, double factor) {
  to.resize(std::max(to.size(), from.size()));
  for (size_t i = 0; i < from.size(); ++i) to[i] += factor * from[i];
}

}  // namespace

Sketch::Sketch(const trace::Tensor& tensor) {
  const trace::Fingerprint& print = tensor.fingerprint();
  const double factor = std::ldexp(1.0, print.exponent()) / scale_of(tensor);
  lanes = scaled(print.sketch(), factor);
  row_profile = scaled(print.row_profile(), factor);
  column_profile = scaled(print.column_profile(), factor);
}

void Sketch::add(const Sketch& other, double factor) {
  add_scaled(lanes, other.lanes, factor);
  add_scaled(row_profile, other.row_profile, factor);
  add_scaled(column_profile, other.column_profile, factor);
}

Sketch operator-(Sketch a, const Sketch& b) {
  a.add(b, -1);
  return a;
}

double dot(const Sketch& a, const Sketch& b) {
  const auto shared = static_cast<ptrdiff_t>(std::min(a.lanes.size(), b.lanes.size()));
  return std::inner_product(a.lanes.begin(), a.lanes.begin() + shared, b.lanes.begin(), 0.0);
}

double scale_of(const trace::Tensor& tensor) { return tensor.scale() == 0 ? 1 : tensor.scale(); }

}  // namespace rankscope::analysis
