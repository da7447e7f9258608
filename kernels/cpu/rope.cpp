#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void rotate(std::string_view kernel, const Tensor& x, const Tensor& table, const RopeLayout& layout,
            float sign, const Tensor& y) {
  if (x.size() == 0) return;
  const Routines& simd = CpuDevice::of(x).simd();
  const FloatRows in(x), out(y);
  const auto boundaries = layout.cu_seqlens_padded;
  const auto local = [&](int32_t boundary) { return int64_t{boundary / layout.cp_size}; };
  launch_rows(kernel, x, 1, [&](int64_t row, Scratch scratch) {
    const RowSpan row_span{row, 0, x.columns()};
    const float* values = in.read(row_span, scratch[0]);
    const auto end = std::ranges::upper_bound(boundaries, row, std::less(), local);
    if (end == boundaries.begin() || end == boundaries.end()) return out.write(row_span, values);
    const int64_t first = local(end[-1]);
    const int64_t position = layout.position(row - first, local(*end) - first);
    float* result = out.destination(row_span, scratch[0]);
    simd.rotate(values, data<float>(table, position), sign, table.columns() / 2,
                x.columns() / layout.head_size, layout.head_size, result);
    out.write(row_span, result);
  });
}

void rope(const Tensor& x, const Tensor& table, const RopeLayout& layout, const Tensor& y) {
  rotate("rope", x, table, layout, 1, y);
}

void rope_backward(const Tensor& grad_y, const Tensor& table, const RopeLayout& layout,
                   const Tensor& grad_x) {
  rotate("rope_backward", grad_y, table, layout, -1, grad_x);
}

}  // namespace

void add_rope_kernels(KernelTable& table) {
  table.rope = rope;
  table.rope_backward = rope_backward;
}

}  // namespace rankscope::kernels::cpu
