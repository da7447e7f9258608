#include "viewer/model/sketch.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace rankscope::analysis {
namespace {

// Loops over this many elements become vector instructions.
constexpr size_t block = 16;

// Both versions round alike, since neither fuses a product with a sum.
#if defined(__x86_64__) && defined(__GLIBC__)
#define RANKSCOPE_WIDE_VECTORS [[gnu::target_clones("avx2", "default")]]
#else
#define RANKSCOPE_WIDE_VECTORS
#endif

template <typename Body>
[[gnu::always_inline]] inline void in_blocks(size_t size, const Body& body) {
  size_t start = 0;
  for (; start + block <= size; start += block) {
#pragma GCC unroll 16
    for (size_t lane = 0; lane < block; ++lane) body(start + lane, lane);
  }
  for (size_t lane = 0; start + lane < size; ++lane) body(start + lane, lane);
}

template <typename Term>
[[gnu::always_inline]] inline double sum_of(size_t size, const Term& term) {
  std::array<double, block> sums{};
  in_blocks(size, [&](size_t i, size_t lane) { sums[lane] += term(i); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

RANKSCOPE_WIDE_VECTORS void add_floats(double* __restrict to, const float* __restrict from,
                                       size_t size, double factor) {
  in_blocks(size, [=](size_t i, size_t /*lane*/) { to[i] += factor * from[i]; });
}

RANKSCOPE_WIDE_VECTORS void add_doubles(double* __restrict to, const double* __restrict from,
                                        size_t size, double factor) {
  in_blocks(size, [=](size_t i, size_t /*lane*/) { to[i] += factor * from[i]; });
}

RANKSCOPE_WIDE_VECTORS double sum_products(const double* a, const double* b, size_t size) {
  return sum_of(size, [=](size_t i) { return a[i] * b[i]; });
}

RANKSCOPE_WIDE_VECTORS double sum_squared_gaps(const double* a, const double* b, size_t size) {
  return sum_of(size, [=](size_t i) { return (a[i] - b[i]) * (a[i] - b[i]); });
}

void add_scaled(std::vector<double>& to, const google::protobuf::RepeatedField<float>& from,
                double factor) {
  const auto size = static_cast<size_t>(from.size());
  if (to.size() < size) to.resize(size);
  add_floats(to.data(), from.data(), size, factor);
}

void add_scaled(std::vector<double>& to, const std::vector<double>& from, double factor) {
  if (to.size() < from.size()) to.resize(from.size());
  add_doubles(to.data(), from.data(), from.size(), factor);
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
  return sum_products(a.lanes.data(), b.lanes.data(), std::min(a.lanes.size(), b.lanes.size()));
}

double squared_distance(const Sketch& a, const Sketch& b) {
  if (a.lanes.size() != b.lanes.size()) return squared_norm(a - b);
  return sum_squared_gaps(a.lanes.data(), b.lanes.data(), a.lanes.size());
}

double scale_of(const trace::Tensor& tensor) {
  return (tensor.scale() == 0 ? 1 : tensor.scale()) *
         (tensor.loss_scale() == 0 ? 1 : tensor.loss_scale());
}

}  // namespace rankscope::analysis
