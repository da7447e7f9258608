#include "kernels/ops/rope.h"

#include <cmath>
#include <vector>

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

void check_boundaries(const Contract& call, const RopeLayout& layout, int64_t rows,
                      int64_t positions) {
  const auto boundaries = layout.cu_seqlens_padded;
  call.require(!boundaries.empty() && boundaries[0] >= 0,
               "cu_seqlens_padded must start with an offset of 0 or more");
  for (size_t i = 1; i < boundaries.size(); ++i) {
    call.require(boundaries[i] >= boundaries[i - 1],
                 "cu_seqlens_padded falls from {} to {} at entry {}", boundaries[i - 1],
                 boundaries[i], i);
    const int64_t end = boundaries[i] / layout.cp_size;
    const int64_t length = end - boundaries[i - 1] / layout.cp_size;
    call.require(end <= rows, "cu_seqlens_padded[{}] is {}, beyond {} rows on each of {} CP ranks",
                 i, boundaries[i], rows, layout.cp_size);
    if (length == 0) continue;
    const int64_t last = layout.position(length - 1, length);
    call.require(last < positions, "sequence {} needs position {}, but the table has {} rows",
                 i - 1, last, positions);
  }
}

void check_and_plan(Contract& call, const Tensor& x, const Tensor& table,
                    const RopeLayout& layout) {
  call.matrix("table", table, DType::f32);
  call.require(layout.head_size > 0 && x.columns() % layout.head_size == 0,
               "{} columns are no multiple of the head size {}", x.columns(), layout.head_size);
  call.require(table.columns() % 2 == 0 && table.columns() <= layout.head_size,
               "the table has {} columns, but needs an even number up to the head size {}",
               table.columns(), layout.head_size);
  call.require(layout.cp_rank >= 0 && layout.cp_rank < layout.cp_size,
               "there is no CP rank {} among {}", layout.cp_rank, layout.cp_size);
  plan_rope(call, x, table, layout);
  check_boundaries(call, layout, x.rows(), table.rows());
}

}  // namespace

Tensor rope_table(Device& device, std::span<const float> frequencies, int64_t positions) {
  const int64_t n = std::ssize(frequencies);
  Tensor table = device.allocate(DType::f32, positions, 2 * n);
  std::vector<float> values(table.size());
  for (int64_t position = 0; position < positions; ++position) {
    for (int64_t i = 0; i < n; ++i) {
      const double angle = static_cast<float>(position) * frequencies[i];
      values[position * 2 * n + i] = static_cast<float>(std::cos(angle));
      values[position * 2 * n + n + i] = static_cast<float>(std::sin(angle));
    }
  }
  device.upload(std::as_bytes(std::span(values)), table);
  return table;
}

void rope(const Tensor& x, const Tensor& table, const RopeLayout& layout, const Tensor& y) {
  Contract call("rope");
  call.floats("x", x);
  call.floats_like("y", y, x);
  check_and_plan(call, x, table, layout);
  call.kernels().rope(x, table, layout, y);
}

void rope_backward(const Tensor& grad_y, const Tensor& table, const RopeLayout& layout,
                   const Tensor& grad_x) {
  Contract call("rope_backward");
  call.floats("grad_y", grad_y);
  call.floats_like("grad_x", grad_x, grad_y);
  check_and_plan(call, grad_y, table, layout);
  call.kernels().rope_backward(grad_y, table, layout, grad_x);
}

}  // namespace rankscope::kernels
