#include "kernels/ops/moe.h"

#include <limits>

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

void check_choices(Contract& call, const Tensor& logits, const Tensor& choices) {
  call.floats("logits", logits);
  call.matrix("choices", choices, DType::i32, logits.rows());
  call.require(choices.columns() >= 1 && choices.columns() <= logits.columns(),
               "a token cannot choose {} of {} experts", choices.columns(), logits.columns());
}

// `name` is the tensor with a row for each token.
void check_permutation(Contract& call, std::string_view name, const Tensor& tokens,
                       const Tensor& slots, const Tensor& permuted) {
  call.floats(name, tokens);
  call.matrix("slots", slots, DType::i32, tokens.rows());
  call.floats("the permuted tensor", permuted, Contract::any, tokens.columns());
}

void check_weights(Contract& call, const Tensor& slots, const Tensor& choices,
                   const Tensor& weights) {
  call.matrix("choices", choices, DType::i32, slots.rows(), slots.columns());
  call.matrix("weights", weights, DType::f32, slots.rows());
}

}  // namespace

void route(const Tensor& logits, RouterOrder order, const Tensor& real_tokens,
           const Tensor& forced_choices, const Routing& routing) {
  Contract call("route");
  check_choices(call, logits, routing.choices);
  const int64_t tokens = logits.rows();
  const int64_t experts = logits.columns();
  if (real_tokens.defined()) call.vector("real_tokens", real_tokens, DType::i32, tokens);
  if (forced_choices.defined()) {
    call.matrix("forced_choices", forced_choices, DType::i32, tokens, routing.choices.columns());
  }
  call.matrix("weights", routing.weights, DType::f32, tokens, experts);
  call.vector("margins", routing.margins, DType::f32, tokens);
  if (routing.statistics.defined()) {
    call.vector("statistics", routing.statistics, DType::f32, 2 * experts);
  }
  plan_launch(call, geometry::narrow_rows(call.operation(), tokens, 2 * experts));
  if (routing.statistics.defined()) plan_column_sums(call, tokens, 2 * experts);
  call.kernels().route(logits, order, real_tokens, forced_choices, routing);
}

void auxiliary_loss(const Tensor& statistics, const AuxiliaryLoss& auxiliary, const Tensor& loss) {
  Contract call("auxiliary_loss");
  call.vector("counts", auxiliary.counts, DType::f32);
  call.vector("statistics", statistics, DType::f32, 2 * auxiliary.counts.size());
  call.vector("loss", loss, DType::f32, 1);
  plan_launch(call, geometry::single_block(call.operation()));
  call.kernels().auxiliary_loss(statistics, auxiliary, loss);
}

void route_backward(const Tensor& logits, RouterOrder order, const Tensor& choices,
                    const Tensor& grad_weights, const AuxiliaryLoss& auxiliary,
                    const Tensor& grad_logits) {
  Contract call("route_backward");
  check_choices(call, logits, choices);
  call.matrix("grad_weights", grad_weights, DType::f32, logits.rows(), logits.columns());
  if (auxiliary.counts.defined()) {
    call.vector("counts", auxiliary.counts, DType::f32, logits.columns());
  }
  call.floats_like("grad_logits", grad_logits, logits);
  plan_launch(call, geometry::narrow_rows(call.operation(), logits.rows(), 2 * logits.columns()));
  call.kernels().route_backward(logits, order, choices, grad_weights, auxiliary, grad_logits);
}

void sort_by_expert(const Tensor& choices, const Tensor& slots, const Tensor& sources,
                    const Tensor& counts) {
  Contract call("sort_by_expert");
  call.matrix("choices", choices, DType::i32);
  call.require(choices.size() <= std::numeric_limits<int32_t>::max(),
               "{} choices are too many for int32 slots", choices.size());
  call.matrix("slots", slots, DType::i32, choices.rows(), choices.columns());
  call.vector("sources", sources, DType::i32, choices.size());
  call.vector("counts", counts, DType::i32);
  plan_launch(call, geometry::rows(call.operation(), counts.size(), choices.size()));
  call.kernels().sort_by_expert(choices, slots, sources, counts);
}

void permute(const Tensor& x, const Tensor& slots, const Tensor& permuted) {
  Contract call("permute");
  check_permutation(call, "x", x, slots, permuted);
  plan_elementwise(call, x);
  call.kernels().permute(x, slots, permuted);
}

void permute_backward(const Tensor& grad_permuted, const Tensor& slots, const Tensor& grad_x) {
  Contract call("permute_backward");
  check_permutation(call, "grad_x", grad_x, slots, grad_permuted);
  plan_elementwise(call, grad_x);
  call.kernels().permute_backward(grad_permuted, slots, grad_x);
}

void unpermute(const Tensor& permuted, const Tensor& slots, const Tensor& choices,
               const Tensor& weights, const Tensor& y) {
  Contract call("unpermute");
  check_permutation(call, "y", y, slots, permuted);
  check_weights(call, slots, choices, weights);
  plan_elementwise(call, y);
  call.kernels().unpermute(permuted, slots, choices, weights, y);
}

void unpermute_backward(const Tensor& permuted, const Tensor& slots, const Tensor& choices,
                        const Tensor& weights, const Tensor& grad_y, const Tensor& grad_permuted,
                        const Tensor& grad_weights) {
  Contract call("unpermute_backward");
  check_permutation(call, "grad_y", grad_y, slots, permuted);
  check_weights(call, slots, choices, weights);
  call.floats_like("grad_permuted", grad_permuted, permuted);
  call.matrix("grad_weights", grad_weights, DType::f32, weights.rows(), weights.columns());
  plan_launch(call, geometry::rows(call.operation(), grad_y.rows(), grad_y.columns()));
  call.kernels().unpermute_backward(permuted, slots, choices, weights, grad_y, grad_permuted,
                                    grad_weights);
}

}  // namespace rankscope::kernels
