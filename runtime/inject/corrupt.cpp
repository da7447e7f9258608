#include "runtime/inject/corrupt.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/device.h"
#include "kernels/elementwise.h"

namespace rankscope::runtime {
namespace {

// The local indices that are not padding, starting from the middle one.
std::vector<int64_t> real_indices(const AxisRef& axis) {
  if (!axis) return {0};
  const std::vector<int64_t> global = axis->global_indices();
  std::vector<int64_t> real;
  for (int64_t i = 0; i < axis->size; ++i) {
    if (global[i] >= 0) real.push_back(i);
  }
  std::ranges::rotate(real, real.begin() + std::ssize(real) / 2);
  return real;
}

// Prefers an element that is not zero: zeros are often what nothing reads, such as the weight of an
// expert that was not chosen.
kernels::Tensor pick_element(const kernels::Tensor& tensor, const Placement& placement) {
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

void set_element(const kernels::Tensor& tensor, const Placement& placement, double value) {
  const kernels::Tensor element = pick_element(tensor, placement);
  if (element.defined()) tensor.device().fill(element, value);
}

}  // namespace

void corrupt(const Injection& injection, const kernels::Tensor& tensor,
             const Placement& placement) {
  switch (injection.fault) {
    case Fault::nan:
      set_element(tensor, placement, std::numeric_limits<double>::quiet_NaN());
      break;
    case Fault::inf:
      set_element(tensor, placement, std::numeric_limits<double>::infinity());
      break;
    case Fault::scale:
      kernels::scale(tensor, static_cast<float>(injection.value), tensor);
      break;
  }
}

}  // namespace rankscope::runtime
