#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "kernels/core/arithmetic.h"
#include "kernels/core/device.h"
#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// Checks the arguments of one call, and throws a KernelError that names the operation.
class Contract {
 public:
  // Stands for an extent that is free.
  static constexpr int64_t any = -1;

  explicit Contract(std::string_view operation) : operation_(operation) {}

  template <class... Args>
  void require(bool holds, fmt::format_string<Args...> message, Args&&... args) const {
    if (!holds) fail(fmt::format(message, std::forward<Args>(args)...));
  }
  [[noreturn]] void fail(const std::string& message) const;

  // Each also checks that the tensor exists, on the same device as the ones before it.
  void exists(std::string_view name, const Tensor& tensor);
  void floats(std::string_view name, const Tensor& tensor, int64_t rows = any,
              int64_t columns = any);
  void floats_like(std::string_view name, const Tensor& tensor, const Tensor& other);
  void matrix(std::string_view name, const Tensor& tensor, DType dtype, int64_t rows = any,
              int64_t columns = any);
  void float_vector(std::string_view name, const Tensor& tensor, int64_t size = any);
  void vector(std::string_view name, const Tensor& tensor, DType dtype, int64_t size = any);

  [[nodiscard]] std::string_view operation() const { return operation_; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] const KernelTable& kernels() const { return device_->kernel_table(); }

 private:
  void shape(std::string_view name, const Tensor& tensor, int64_t rows, int64_t columns) const;

  std::string_view operation_;
  Device* device_ = nullptr;
};

}  // namespace rankscope::kernels
