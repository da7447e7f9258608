#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "kernels/cpu/cpu_device.h"

// How the CPU kernels reach their tensors and cut their work. They compute on fp32 pieces of rows:
// in place for fp32 tensors, and through a small buffer for the 16-bit ones.

namespace rankscope::kernels::cpu {

template <class T>
T* data(const Tensor& tensor, int64_t row = 0, int64_t column = 0) {
  const uintptr_t offset = (row * tensor.row_stride() + column) * size_of(tensor.dtype());
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.address()) + offset);
}

inline size_t row_bytes(const Tensor& tensor) { return tensor.columns() * size_of(tensor.dtype()); }

// For walks down a band of columns, which the processor does not foresee.
inline constexpr int64_t prefetch_rows = 4;

inline void prefetch(const void* first, size_t bytes) {
  for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(first) + i);
}

// A contiguous tensor as one row.
inline Tensor flat(const Tensor& tensor) { return tensor.reshape(1, tensor.size()); }

// Columns first to first + count - 1 of one row.
struct RowSpan {
  int64_t row = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// A float tensor, seen as fp32. Each `buffer` has room for the piece.
class FloatRows {
 public:
  explicit FloatRows(const Tensor& tensor)
      : simd_(CpuDevice::of(tensor).simd()),
        base_(data<std::byte>(tensor)),
        dtype_(tensor.dtype()),
        element_bytes_(size_of(dtype_)),
        row_stride_(tensor.row_stride()) {}

  const float* read(RowSpan row_span, float* buffer) const {
    if (dtype_ == DType::f32) return static_cast<const float*>(at(row_span));
    simd_.widen(dtype_, at(row_span), row_span.count, buffer);
    return buffer;
  }

  // Always into the buffer.
  void copy(RowSpan row_span, float* buffer) const {
    const float* values = read(row_span, buffer);
    if (values != buffer) std::copy_n(values, row_span.count, buffer);
  }

  void prefetch(RowSpan row_span) const {
    cpu::prefetch(at(row_span), row_span.count * element_bytes_);
  }

  // Where to compute the piece, so that `write` has the least to do.
  float* destination(RowSpan row_span, float* buffer) const {
    return dtype_ == DType::f32 ? static_cast<float*>(at(row_span)) : buffer;
  }

  void write(RowSpan row_span, const float* values) const {
    if (dtype_ != DType::f32) {
      simd_.narrow(dtype_, values, row_span.count, at(row_span));
    } else if (values != at(row_span)) {
      std::copy_n(values, row_span.count, static_cast<float*>(at(row_span)));
    }
  }

  void write(RowSpan row_span, const float* values, Write mode, float* buffer) const {
    if (mode == Write::overwrite) return write(row_span, values);
    float* sum = destination(row_span, buffer);
    simd_.add(read(row_span, buffer), values, row_span.count, sum);
    write(row_span, sum);
  }

  // All three formats spell zero with zero bits.
  void clear(RowSpan row_span) const {
    std::fill_n(static_cast<std::byte*>(at(row_span)), row_span.count * element_bytes_,
                std::byte{0});
  }

 private:
  [[nodiscard]] void* at(RowSpan row_span) const {
    return base_ + (row_span.row * row_stride_ + row_span.first) * element_bytes_;
  }

  const Routines& simd_;
  std::byte* base_;
  DType dtype_;
  size_t element_bytes_;
  int64_t row_stride_;
};

// Enough elements to outweigh handing a task to another thread.
inline constexpr int64_t task_elements = 32768;

// Cuts a matrix into pieces that fit the first-level cache, and deals them out to tasks.
class RowSpans {
 public:
  static constexpr int64_t longest = 2048;

  RowSpans(int64_t rows, int64_t columns)
      : columns_(columns),
        per_row_(ceil_div(columns, longest)),
        total_(rows * per_row_),
        per_task_(task_elements / std::clamp<int64_t>(columns, 1, longest)) {}

  [[nodiscard]] int64_t tasks() const { return ceil_div(total_, per_task_); }

  template <class Body>
  void visit(int64_t task, const Body& body) const {
    for (int64_t i = task * per_task_; i < std::min(total_, (task + 1) * per_task_); ++i) {
      const int64_t first = i % per_row_ * longest;
      body(RowSpan{i / per_row_, first, std::min(longest, columns_ - first)});
    }
  }

 private:
  int64_t columns_;
  int64_t per_row_;
  int64_t total_;
  int64_t per_task_;
};

// Runs body(piece, scratch) over a tensor's shape, with `buffers` arrays that each hold a piece.
template <class Body>
void launch_spans(std::string_view kernel, const Tensor& shape, int64_t buffers, const Body& body) {
  const RowSpans row_spans(shape.rows(), shape.columns());
  CpuDevice::of(shape).launch(
      kernel, row_spans.tasks(), {buffers, std::min(shape.columns(), RowSpans::longest)},
      [&](int64_t task, Scratch scratch) {
        row_spans.visit(task, [&](RowSpan row_span) { body(row_span, scratch); });
      });
}

// Deals whole rows out to tasks.
class RowBands {
 public:
  RowBands(int64_t rows, int64_t columns, int64_t least_rows = 1)
      : rows_(rows),
        per_task_(std::max(least_rows, task_elements / std::max<int64_t>(columns, 1))) {}

  [[nodiscard]] int64_t tasks() const { return ceil_div(rows_, per_task_); }
  [[nodiscard]] int64_t first(int64_t task) const { return task * per_task_; }
  [[nodiscard]] int64_t end(int64_t task) const { return std::min(rows_, first(task + 1)); }

 private:
  int64_t rows_;
  int64_t per_task_;
};

// Runs body(row, scratch) for each row of a tensor, with `buffers` arrays that each hold a row.
template <class Body>
void launch_rows(std::string_view kernel, const Tensor& shape, int64_t buffers, const Body& body) {
  const RowBands bands(shape.rows(), shape.columns());
  CpuDevice::of(shape).launch(kernel, bands.tasks(), {buffers, shape.columns()},
                              [&](int64_t task, Scratch scratch) {
                                for (int64_t row = bands.first(task); row < bands.end(task); ++row)
                                  body(row, scratch);
                              });
}

// sums (fp32 [columns]) = the rows of x, added in a fixed order.
void column_sums(const Tensor& x, const Tensor& sums, Write write);

}  // namespace rankscope::kernels::cpu
