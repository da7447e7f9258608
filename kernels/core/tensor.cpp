#include "kernels/core/tensor.h"

#include <fmt/format.h>

#include "kernels/core/error.h"

namespace rankscope::kernels {

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || count > rows_ - first) {
    throw KernelError(
        fmt::format("slice_rows: {} rows from row {} are not in {}", count, first, describe()));
  }
  return view(first * row_stride_, count, columns_);
}

Tensor Tensor::slice_columns(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || count > columns_ - first) {
    throw KernelError(fmt::format("slice_columns: {} columns from column {} are not in {}", count,
                                  first, describe()));
  }
  return view(first, rows_, count);
}

Tensor Tensor::reshape(int64_t rows, int64_t columns) const {
  int64_t elements = 0;
  if (!contiguous() || rows < 0 || columns < 0 ||
      __builtin_mul_overflow(rows, columns, &elements) || elements != size()) {
    throw KernelError(
        fmt::format("reshape: {} cannot be viewed as [{}, {}]", describe(), rows, columns));
  }
  Tensor result = view(0, rows, columns);
  result.row_stride_ = columns;
  return result;
}

std::string Tensor::describe() const {
  if (!defined()) return "no tensor";
  const std::string text = fmt::format("{}[{}, {}]", name_of(dtype_), rows_, columns_);
  return contiguous() ? text : fmt::format("{} with row stride {}", text, row_stride_);
}

Tensor Tensor::view(int64_t offset, int64_t rows, int64_t columns) const {
  Tensor result = *this;
  result.rows_ = rows;
  result.columns_ = columns;
  // An empty view may start beyond the allocation, or have none.
  if (result.size() > 0) result.memory_ = {memory_, memory_.get() + offset * size_of(dtype_)};
  return result;
}

}  // namespace rankscope::kernels
