#include "kernels/core/contract.h"

namespace rankscope::kernels {

void Contract::fail(const std::string& message) const {
  throw KernelError(fmt::format("{}: {}", operation_, message));
}

void Contract::exists(std::string_view name, const Tensor& tensor) {
  require(tensor.defined(), "{} is missing", name);
  if (device_ == nullptr) device_ = &tensor.device();
  require(device_ == &tensor.device(), "{} is on another device than the other arguments", name);
}

void Contract::floats(std::string_view name, const Tensor& tensor, int64_t rows, int64_t columns) {
  exists(name, tensor);
  if (!is_storage_float(tensor.dtype())) {
    fail(fmt::format("{} is {}, but must be fp32, bf16 or fp16", name, tensor.describe()));
  }
  shape(name, tensor, rows, columns);
}

void Contract::floats_like(std::string_view name, const Tensor& tensor, const Tensor& other) {
  floats(name, tensor, other.rows(), other.columns());
}

void Contract::matrix(std::string_view name, const Tensor& tensor, DType dtype, int64_t rows,
                      int64_t columns) {
  exists(name, tensor);
  if (tensor.dtype() != dtype) {
    fail(fmt::format("{} is {}, but must be {}", name, tensor.describe(), name_of(dtype)));
  }
  shape(name, tensor, rows, columns);
}

void Contract::float_vector(std::string_view name, const Tensor& tensor, int64_t size) {
  floats(name, tensor);
  vector(name, tensor, tensor.dtype(), size);
}

void Contract::vector(std::string_view name, const Tensor& tensor, DType dtype, int64_t size) {
  matrix(name, tensor, dtype);
  if (!tensor.contiguous()) {
    fail(fmt::format("{} is {}, but must be contiguous", name, tensor.describe()));
  }
  if (size != any && tensor.size() != size) {
    fail(fmt::format("{} is {}, but must have {} elements", name, tensor.describe(), size));
  }
}

void Contract::shape(std::string_view name, const Tensor& tensor, int64_t rows,
                     int64_t columns) const {
  if (rows == any) rows = tensor.rows();
  if (columns == any) columns = tensor.columns();
  if (tensor.rows() != rows || tensor.columns() != columns) {
    fail(fmt::format("{} is {}, but must be [{}, {}]", name, tensor.describe(), rows, columns));
  }
}

}  // namespace rankscope::kernels
