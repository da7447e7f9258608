#include "viewer/analysis/sketch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace rankscope::analysis {
namespace {

// Loops over this many elements become vector instructions.
constexpr size_t block = 8;

template <typename Body>
[[gnu::always_inline]] inline void in_blocks(size_t size, const Body& body) {
  size_t start = 0;
  for (; start + block <= size; start += block) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < block; ++lane) body(start + lane, lane);
  }
  for (size_t lane = 0; start + lane < size; ++lane) body(start + lane, lane);
}

template <typename Number>
void add_scaled(double* __restrict to, const Number* __restrict from, size_t size, double factor) {
  in_blocks(size, [=](size_t i, size_t /*lane*/) { to[i] += factor * from[i]; });
}

template <typename Numbers>
void add_scaled(std::vector<double>& to, const Numbers& from, double factor) {
  const auto size = static_cast<size_t>(from.size());
  if (to.size() < size) to.resize(size);
  add_scaled(to.data(), from.data(), size, factor);
}

template <typename Term>
double sum_of(size_t size, const Term& term) {
  std::array<double, block> sums{};
  in_blocks(size, [&](size_t i, size_t lane) { sums[lane] += term(i); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

Sketch::Sketch(const trace::Tensor& tensor, bool with_profiles) {
  const trace::Fingerprint& print = tensor.fingerprint();
  const double factor = std::ldexp(1.0, print.exponent()) / scale_of(tensor);
  add_scaled(lanes, print.sketch(), factor);
  if (!with_profiles) return;
  add_scaled(row_profile, print.row_profile(), factor);
  add_scaled(column_profile, print.column_profile(), factor);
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
  return sum_of(std::min(a.lanes.size(), b.lanes.size()),
                [&](size_t i) { return a.lanes[i] * b.lanes[i]; });
}

double squared_distance(const Sketch& a, const Sketch& b) {
  if (a.lanes.size() != b.lanes.size()) return squared_norm(a - b);
  return sum_of(a.lanes.size(),
                [&](size_t i) { return (a.lanes[i] - b.lanes[i]) * (a.lanes[i] - b.lanes[i]); });
}

double scale_of(const trace::Tensor& tensor) { return tensor.scale() == 0 ? 1 : tensor.scale(); }

}  // namespace rankscope::analysis
