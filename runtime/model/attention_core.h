// Causal attention over packed sequences whose tokens are spread over the CP group. These run
// inside one operation, and their tensors are its temporaries.
#pragma once

#include "kernels/ops/attention.h"
#include "runtime/data/microbatch.h"
#include "runtime/op/context.h"

namespace rankscope::runtime {

struct CoreProblem {
  const Microbatch& batch;
  const Boundaries& boundaries;
  int64_t head_size = 0;
  kernels::AttentionBackend backend = kernels::AttentionBackend::flash;
};

// As the kernel saw them: under Ulysses, whole sequences of fewer heads.
struct CoreState {
  Tensor q, k, v, out, lse;
};

Tensor core_forward(Context& context, const CoreProblem& problem, const Tensor& q, const Tensor& k,
                    const Tensor& v, CoreState& state);

// Overwrites `gradients`, which are shaped as the inputs of core_forward.
void core_backward(Context& context, const CoreProblem& problem, const CoreState& state,
                   const Tensor& grad_out, const kernels::AttentionGradients& gradients);

}  // namespace rankscope::runtime
