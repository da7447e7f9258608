#include "kernels/ops/optimizer.h"

#include <cmath>

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

void check_adamw(Contract& call, const Tensor& grad, const AdamWOptions& options,
                 const AdamWState& state) {
  call.vector("grad", grad, DType::f32);
  call.vector("weight", state.weight, DType::f32, grad.size());
  call.vector("first_moment", state.first_moment, DType::f32, grad.size());
  call.vector("second_moment", state.second_moment, DType::f32, grad.size());
  call.require(options.step >= 1, "the step is {}, but counts from 1", options.step);
  call.require(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
               "the betas are {} and {}, but must be at least 0 and below 1", options.beta1,
               options.beta2);
}

}  // namespace

AdamWFactors factors_of(const AdamWOptions& options) {
  const auto step = static_cast<double>(options.step);
  const auto single = [](double value) { return static_cast<float>(value); };
  return {.grad = options.grad_factor,
          .beta1 = single(options.beta1),
          .rest1 = single(1 - options.beta1),
          .beta2 = single(options.beta2),
          .rest2 = single(1 - options.beta2),
          .unbias2 = single(1 / std::sqrt(1 - std::pow(options.beta2, step))),
          .epsilon = single(options.epsilon),
          .step_size = single(-options.lr / (1 - std::pow(options.beta1, step))),
          .decay = single(-options.lr * options.weight_decay)};
}

void sum_of_squares(const Tensor& x, const Tensor& total, Write write) {
  Contract call("sum_of_squares");
  call.floats("x", x);
  call.vector("total", total, DType::f64, 1);
  plan_launch(call, geometry::stretches(call.operation(), x));
  plan_launch(call, geometry::single_block("sum_of_squares_total"));
  call.kernels().sum_of_squares(x, total, write);
}

void adamw_update(const Tensor& grad, const AdamWOptions& options, const AdamWState& state,
                  const Tensor& update) {
  Contract call("adamw_update");
  check_adamw(call, grad, options, state);
  call.vector("update", update, DType::f32, grad.size());
  plan_elementwise(call, grad);
  call.kernels().adamw_update(grad, options, state, update);
}

void apply_update(const Tensor& update, const Tensor& weight, const Tensor& rounded_weight) {
  Contract call("apply_update");
  call.vector("update", update, DType::f32);
  call.vector("weight", weight, DType::f32, update.size());
  if (rounded_weight.defined()) call.float_vector("rounded_weight", rounded_weight, update.size());
  plan_elementwise(call, update);
  call.kernels().apply_update(update, weight, rounded_weight);
}

void adamw_step(const Tensor& grad, const AdamWOptions& options, const AdamWState& state,
                const Tensor& rounded_weight) {
  Contract call("adamw_step");
  check_adamw(call, grad, options, state);
  if (rounded_weight.defined()) call.float_vector("rounded_weight", rounded_weight, grad.size());
  plan_elementwise(call, grad);
  call.kernels().adamw_step(grad, options, state, rounded_weight);
}

}  // namespace rankscope::kernels
