#include <cstring>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void add(const Tensor& a, const Tensor& b, const Tensor& sum) {
  const Routines& simd = CpuDevice::of(a).simd();
  const FloatRows left(a), right(b), out(sum);
  launch_spans("add", sum, 2, [&](RowSpan row_span, Scratch scratch) {
    float* result = out.destination(row_span, scratch[0]);
    simd.add(left.read(row_span, scratch[0]), right.read(row_span, scratch[1]), row_span.count,
             result);
    out.write(row_span, result);
  });
}

void scale(const Tensor& x, float factor, const Tensor& y) {
  const Routines& simd = CpuDevice::of(x).simd();
  const FloatRows in(x), out(y);
  launch_spans("scale", y, 1, [&](RowSpan row_span, Scratch scratch) {
    float* result = out.destination(row_span, scratch[0]);
    simd.scale(in.read(row_span, scratch[0]), factor, row_span.count, result);
    out.write(row_span, result);
  });
}

void cast(const Tensor& x, const Tensor& y) {
  const FloatRows in(x), out(y);
  launch_spans("cast", y, 1, [&](RowSpan row_span, Scratch scratch) {
    out.write(row_span, in.read(row_span, out.destination(row_span, scratch[0])));
  });
}

void gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y) {
  if (y.size() == 0) return;
  launch_rows("gather_rows", y, 0, [&](int64_t row, Scratch /*scratch*/) {
    const int64_t index = data<int32_t>(indices)[row];
    if (index >= 0 && index < x.rows()) {
      std::memcpy(data<std::byte>(y, row), data<std::byte>(x, index), row_bytes(y));
    } else {
      std::memset(data<std::byte>(y, row), 0, row_bytes(y));
    }
  });
}

void scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y) {
  if (x.size() == 0) return;
  launch_rows("scatter_rows", x, 0, [&](int64_t row, Scratch /*scratch*/) {
    const int64_t index = data<int32_t>(indices)[row];
    if (index < 0 || index >= y.rows()) return;
    std::memcpy(data<std::byte>(y, index), data<std::byte>(x, row), row_bytes(y));
  });
}

void swiglu(const Tensor& gate_up, const Tensor& y) {
  const Routines& simd = CpuDevice::of(y).simd();
  const FloatRows in(gate_up), out(y);
  launch_spans("swiglu", y, 2, [&](RowSpan gate, Scratch scratch) {
    const RowSpan up{gate.row, gate.first + y.columns(), gate.count};
    float* result = out.destination(gate, scratch[0]);
    simd.swiglu(in.read(gate, scratch[0]), in.read(up, scratch[1]), gate.count, result);
    out.write(gate, result);
  });
}

void swiglu_backward(const Tensor& gate_up, const Tensor& grad_y, const Tensor& grad_gate_up) {
  const Routines& simd = CpuDevice::of(grad_y).simd();
  const FloatRows in(gate_up), grad(grad_y), out(grad_gate_up);
  launch_spans("swiglu_backward", grad_y, 3, [&](RowSpan gate, Scratch scratch) {
    const RowSpan up{gate.row, gate.first + grad_y.columns(), gate.count};
    float* grad_gate = out.destination(gate, scratch[0]);
    float* grad_up = out.destination(up, scratch[1]);
    simd.swiglu_backward(in.read(gate, scratch[0]), in.read(up, scratch[1]),
                         grad.read(gate, scratch[2]), gate.count, grad_gate, grad_up);
    out.write(gate, grad_gate);
    out.write(up, grad_up);
  });
}

}  // namespace

void add_elementwise_kernels(KernelTable& table) {
  table.add = add;
  table.scale = scale;
  table.cast = cast;
  table.gather_rows = gather_rows;
  table.scatter_rows = scatter_rows;
  table.swiglu = swiglu;
  table.swiglu_backward = swiglu_backward;
}

}  // namespace rankscope::kernels::cpu
