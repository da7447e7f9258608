#include "runtime/inject/corrupt.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "formats/base/floats.h"
#include "kernels/core/device.h"
#include "kernels/ops/elementwise.h"

namespace rankscope::runtime {
namespace {

using kernels::Tensor;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

// The local indices that are not padding, starting from the middle one.
std::vector<int64_t> real_indices(const AxisRef& axis) {
  const std::vector<int64_t> global = global_indices(axis);
  std::vector<int64_t> real;
  for (int64_t i = 0; i < std::ssize(global); ++i) {
    if (global[i] >= 0) real.push_back(i);
  }
  std::ranges::rotate(real, real.begin() + std::ssize(real) / 2);
  return real;
}

// Prefers an element that is not zero: zeros are often what nothing reads, such as the weight of an
// expert that was not chosen.
Tensor pick_element(const Tensor& tensor, const Placement& placement) {
  const std::vector<int64_t> rows = real_indices(placement.rows);
  const std::vector<int64_t> columns = real_indices(placement.columns);
  if (rows.empty() || columns.empty()) return {};
  for (const int64_t row : rows) {
    const std::vector<float> values = kernels::to_floats(tensor.slice_rows(row, 1));
    for (const int64_t column : columns) {
      if (values[column] != 0) return tensor.slice_rows(row, 1).slice_columns(column, 1);
    }
  }
  return tensor.slice_rows(rows.front(), 1).slice_columns(columns.front(), 1);
}

void set_element(const Tensor& element, double value) {
  if (element.defined()) element.device().fill(element, value);
}

void flip_bit(const Tensor& element, int bit) {
  if (!element.defined()) return;
  auto bytes = kernels::download<std::byte>(element);
  bytes.at(bit / 8) ^= std::byte{1} << (bit % 8);
  element.device().upload(bytes, element);
}

void swap_rows(const Tensor& tensor, const Placement& placement) {
  const std::vector<int64_t> rows = real_indices(placement.rows);
  if (rows.empty()) return;
  const Tensor first = tensor.slice_rows(rows.front(), 1);
  const auto first_bytes = kernels::download<std::byte>(first);
  for (const int64_t row : rows) {
    const Tensor other = tensor.slice_rows(row, 1);
    const auto other_bytes = kernels::download<std::byte>(other);
    if (other_bytes == first_bytes) continue;
    tensor.device().upload(other_bytes, first);
    tensor.device().upload(first_bytes, other);
    return;
  }
}

// Calls `change` with each real value and a number in [-1, 1) that its coordinates decide.
template <typename Change>
void change_at_random(std::span<float> values, const Placement& placement, uint64_t key,
                      const Change& change) {
  const std::vector<int64_t> columns = global_indices(placement.columns);
  auto value = values.begin();
  for (const int64_t row : global_indices(placement.rows)) {
    for (const int64_t column : columns) {
      const std::array at = {row, column};
      const uint64_t bits = XXH3_64bits_withSeed(at.data(), sizeof(at), key);
      if (row >= 0 && column >= 0) change(*value, static_cast<double>(bits >> 40) * 0x1p-23 - 1);
      ++value;
    }
  }
}

void fill_with_garbage(const Tensor& tensor, const Placement& placement) {
  std::vector<float> values = kernels::to_floats(tensor);
  change_at_random(values, placement, 0,
                   [](float& value, double random) { value = static_cast<float>(4 * random); });
  tensor.device().copy(kernels::from_floats(tensor.device(), tensor.dtype(), tensor.rows(),
                                            tensor.columns(), values),
                       tensor);
}

void fill_padding(const Tensor& tensor, const Placement& placement) {
  const std::vector<int64_t> rows = global_indices(placement.rows);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    if (rows[row] < 0) tensor.device().fill(tensor.slice_rows(row, 1), not_a_number);
  }
}

// As a loop that stops short would: the last quarter of the real rows.
void unwrite_rows(const Tensor& tensor, const Placement& placement, std::byte fresh) {
  std::vector<int64_t> rows = real_indices(placement.rows);
  std::ranges::sort(rows);
  for (size_t i = rows.size() * 3 / 4; i < rows.size(); ++i) {
    const Tensor row = tensor.slice_rows(rows[i], 1);
    tensor.device().upload(std::vector(row.bytes(), fresh), row);
  }
}

}  // namespace

void corrupt(const Injection& injection, const Tensor& tensor, const Placement& placement,
             std::byte fresh) {
  switch (injection.fault) {
    case Fault::nan:
      return set_element(pick_element(tensor, placement), not_a_number);
    case Fault::inf:
      return set_element(pick_element(tensor, placement), std::numeric_limits<double>::infinity());
    case Fault::scale:
      return kernels::scale(tensor, static_cast<float>(injection.value), tensor);
    case Fault::bitflip:
      return flip_bit(pick_element(tensor, placement), static_cast<int>(injection.value));
    case Fault::swap_rows:
      return swap_rows(tensor, placement);
    case Fault::garbage:
      return fill_with_garbage(tensor, placement);
    case Fault::nan_padding:
      return fill_padding(tensor, placement);
    case Fault::unwritten:
      return unwrite_rows(tensor, placement, fresh);
    default:
      return;
  }
}

void nudge(std::span<float> values, const Placement& placement, kernels::DType dtype,
           uint64_t key) {
  double epsilon = f32_format.epsilon;
  if (dtype == kernels::DType::bf16) epsilon = bf16_format.epsilon;
  if (dtype == kernels::DType::f16) epsilon = f16_format.epsilon;
  change_at_random(values, placement, key, [epsilon](float& value, double random) {
    value = static_cast<float>(value * (1 + epsilon * random));
  });
}

}  // namespace rankscope::runtime
