#include "kernels/ops/norm.h"

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

void check_inputs(Contract& call, const Tensor& x, const Tensor& weight) {
  call.floats("x", x);
  call.float_vector("weight", weight);
  const int64_t n = weight.size();
  call.require(n > 0 && x.columns() % n == 0,
               "x has {} columns, which is no multiple of the weight's {} elements", x.columns(),
               n);
}

}  // namespace

void rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& y) {
  Contract call("rms_norm");
  check_inputs(call, x, weight);
  call.floats_like("y", y, x);
  plan_launch(call, geometry::rows(call.operation(), x.size() / weight.size(), weight.size(),
                                   geometry::batch));
  call.kernels().rms_norm(x, weight, epsilon, y);
}

void rms_norm_backward(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& grad_y,
                       const Tensor& grad_x, const Tensor& grad_weight, Write write) {
  Contract call("rms_norm_backward");
  check_inputs(call, x, weight);
  call.floats_like("grad_y", grad_y, x);
  call.floats_like("grad_x", grad_x, x);
  call.vector("grad_weight", grad_weight, DType::f32, weight.size());
  const int64_t n = weight.size();
  const LaunchPlan plan = geometry::norm_backward(call.operation(), x.size() / n, n);
  plan_launch(call, plan);
  plan_column_sums(call, plan.grid[0], n);
  call.kernels().rms_norm_backward(x, weight, epsilon, grad_y, grad_x, grad_weight, write);
}

}  // namespace rankscope::kernels
