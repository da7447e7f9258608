#pragma once

#include <cstdint>

#include "kernels/core/tensor.h"

// A mixture-of-experts layer is: route, sort_by_expert, permute, the experts (grouped_linear and
// swiglu), unpermute. Between expert ranks, gather_rows and scatter_rows regroup what arrives.

namespace rankscope::kernels {

enum class RouterOrder : uint8_t {
  top_k_then_softmax,  // a token's weights add up to 1 (norm_topk_prob)
  softmax_then_top_k,
};

struct Routing {
  Tensor choices;  // int32 [tokens, k], rising within a token; -1 for padding
  Tensor weights;  // fp32 [tokens, experts]; 0 where not chosen
  // fp32 [tokens]: the lowest chosen logit minus the highest refused one. Negative where a forced
  // choice overrode the logits; 0 for padding, or if no expert is refused.
  Tensor margins;
  // Optional fp32 [2, experts], over real tokens: how many chose each expert, then the sum of its
  // probability in the softmax over all experts.
  Tensor statistics;
};

// logits: float [tokens, experts]. Ties go to the lower expert, and a NaN beats any number.
// Optional real_tokens: int32 [tokens], 0 for padding, which goes to no expert.
// Optional forced_choices: int32 [tokens, k], in any order. A token whose row is not k distinct
// experts (all -1, say) chooses for itself.
void route(const Tensor& logits, RouterOrder order, const Tensor& real_tokens,
           const Tensor& forced_choices, const Routing& routing);

// The load-balancing loss is factor * sum over e of counts[e] * (probability sum of e), with
// factor = coefficient * experts / (k * tokens^2). Counts and tokens span the ranks that share the
// microbatch. The probability sums are local, so the ranks' losses add up.
struct AuxiliaryLoss {
  Tensor counts;  // fp32 [experts]; Tensor() for no such loss
  float factor = 0;
};

// loss: fp32 [1].
void auxiliary_loss(const Tensor& statistics, const AuxiliaryLoss& auxiliary, const Tensor& loss);

// The gradient through the weights (grad_weights: fp32 [tokens, experts]) plus that of the
// auxiliary loss, whose factor here includes the loss scale and the microbatch's share.
void route_backward(const Tensor& logits, RouterOrder order, const Tensor& choices,
                    const Tensor& grad_weights, const AuxiliaryLoss& auxiliary,
                    const Tensor& grad_logits);

// Orders the choices by expert, then by token. All int32. slots [tokens, k]: each choice's row in
// that order, or -1 for padding. sources [tokens * k]: each row's token, then -1 for rows left
// over. counts [experts].
void sort_by_expert(const Tensor& choices, const Tensor& slots, const Tensor& sources,
                    const Tensor& counts);

// permuted[slots[t, j]] = x[t]. Floats: x [tokens, hidden], permuted [sum of counts, hidden].
void permute(const Tensor& x, const Tensor& slots, const Tensor& permuted);
void permute_backward(const Tensor& grad_permuted, const Tensor& slots, const Tensor& grad_x);

// y[t] = sum over j of weights[t, choices[t, j]] * permuted[slots[t, j]]; zeros for padding.
void unpermute(const Tensor& permuted, const Tensor& slots, const Tensor& choices,
               const Tensor& weights, const Tensor& y);
void unpermute_backward(const Tensor& permuted, const Tensor& slots, const Tensor& choices,
                        const Tensor& weights, const Tensor& grad_y, const Tensor& grad_permuted,
                        const Tensor& grad_weights);

}  // namespace rankscope::kernels
