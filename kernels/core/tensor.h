#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "kernels/core/dtype.h"

namespace rankscope::kernels {

class Device;

// A two-dimensional view of device memory, which it keeps alive. Copies share the memory, and
// `const` protects the view, not the values.
//
// Conventions of every kernel:
// - Outputs come last, are allocated by the caller, and overlap no input unless a comment says so.
// - A "float" argument is fp32, bf16 or fp16, each argument on its own. Arithmetic is fp32.
// - A [rows, columns] argument may have any row stride. An [n] argument is any contiguous tensor
//   of n elements. An optional argument is left out by passing Tensor().
// - Zero rows are fine. Results do not depend on the number of threads.
// - NaN and Inf spread as in plain arithmetic.
class Tensor {
 public:
  Tensor() = default;

  [[nodiscard]] bool defined() const { return device_ != nullptr; }
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  // In elements.
  [[nodiscard]] int64_t row_stride() const { return row_stride_; }
  [[nodiscard]] int64_t size() const { return rows_ * columns_; }
  // Of the elements, without the gaps between rows.
  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(size()) * size_of(dtype_); }
  [[nodiscard]] bool contiguous() const {
    return size() == 0 || rows_ == 1 || row_stride_ == columns_;
  }
  // Of the first element. Only the device can read what is there.
  [[nodiscard]] void* address() const { return memory_.get(); }

  [[nodiscard]] Tensor slice_rows(int64_t first, int64_t count) const;
  [[nodiscard]] Tensor slice_columns(int64_t first, int64_t count) const;
  // Needs a contiguous tensor of the same size.
  [[nodiscard]] Tensor reshape(int64_t rows, int64_t columns) const;

  // Such as "bf16[128, 64]".
  [[nodiscard]] std::string describe() const;

 private:
  friend class Device;

  [[nodiscard]] Tensor view(int64_t offset, int64_t rows, int64_t columns) const;

  std::shared_ptr<std::byte> memory_;
  Device* device_ = nullptr;
  DType dtype_ = DType::f32;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t row_stride_ = 0;
};

// The dtypes that a "float" argument may have.
constexpr bool is_storage_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

// What a kernel does with the values that an output already holds.
enum class Write : uint8_t { overwrite, accumulate };

}  // namespace rankscope::kernels
