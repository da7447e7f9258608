#include "kernels/ops/elementwise.h"

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {

void add(const Tensor& a, const Tensor& b, const Tensor& sum) {
  Contract call("add");
  call.floats("a", a);
  call.floats_like("b", b, a);
  call.floats_like("sum", sum, a);
  plan_elementwise(call, sum);
  call.kernels().add(a, b, sum);
}

void scale(const Tensor& x, float factor, const Tensor& y) {
  Contract call("scale");
  call.floats("x", x);
  call.floats_like("y", y, x);
  plan_elementwise(call, y);
  call.kernels().scale(x, factor, y);
}

void cast(const Tensor& x, const Tensor& y) {
  Contract call("cast");
  call.floats("x", x);
  call.floats_like("y", y, x);
  plan_elementwise(call, y);
  call.kernels().cast(x, y);
}

void gather_rows(const Tensor& x, const Tensor& indices, const Tensor& y) {
  Contract call("gather_rows");
  call.exists("x", x);
  call.matrix("y", y, x.dtype(), Contract::any, x.columns());
  call.vector("indices", indices, DType::i32, y.rows());
  plan_elementwise(call, y);
  call.kernels().gather_rows(x, indices, y);
}

void scatter_rows(const Tensor& x, const Tensor& indices, const Tensor& y) {
  Contract call("scatter_rows");
  call.exists("x", x);
  call.matrix("y", y, x.dtype(), Contract::any, x.columns());
  call.vector("indices", indices, DType::i32, x.rows());
  plan_elementwise(call, x);
  call.kernels().scatter_rows(x, indices, y);
}

void swiglu(const Tensor& gate_up, const Tensor& y) {
  Contract call("swiglu");
  call.floats("y", y);
  call.floats("gate_up", gate_up, y.rows(), 2 * y.columns());
  plan_elementwise(call, y);
  call.kernels().swiglu(gate_up, y);
}

void swiglu_backward(const Tensor& gate_up, const Tensor& grad_y, const Tensor& grad_gate_up) {
  Contract call("swiglu_backward");
  call.floats("grad_y", grad_y);
  call.floats("gate_up", gate_up, grad_y.rows(), 2 * grad_y.columns());
  call.floats_like("grad_gate_up", grad_gate_up, gate_up);
  plan_elementwise(call, grad_y);
  call.kernels().swiglu_backward(gate_up, grad_y, grad_gate_up);
}

}  // namespace rankscope::kernels
