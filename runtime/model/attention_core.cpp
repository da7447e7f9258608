#include "runtime/model/attention_core.h"

#include <cmath>

#include "kernels/ops/elementwise.h"
#include "runtime/op/collectives.h"

namespace rankscope::runtime {
namespace {

using kernels::AttentionGradients;
using kernels::AttentionSegment;
using kernels::Write;

kernels::AttentionOptions options_of(const CoreProblem& problem,
                                     const std::vector<AttentionSegment>& segments) {
  return {segments, problem.head_size,
          static_cast<float>(1 / std::sqrt(static_cast<double>(problem.head_size))),
          problem.backend};
}

Tensor allocate_lse(const Context& context, const CoreProblem& problem, const Tensor& q) {
  return context.device().allocate(DType::f32, q.rows(), q.columns() / problem.head_size);
}

// ---- Whole sequences on this rank ----

void whole_forward(Context& context, const CoreProblem& problem, CoreState& state) {
  const auto segments =
      kernels::packed_segments(problem.boundaries.real, problem.boundaries.padded);
  state.out = context.allocate_like(state.q);
  state.lse = allocate_lse(context, problem, state.q);
  kernels::attention(state.q, state.k, state.v, options_of(problem, segments), state.out,
                     state.lse);
}

void whole_backward(const CoreProblem& problem, const CoreState& state, const Tensor& grad_out,
                    const AttentionGradients& gradients) {
  const auto segments =
      kernels::packed_segments(problem.boundaries.real, problem.boundaries.padded);
  kernels::attention_backward(state.q, state.k, state.v, state.out, state.lse, grad_out,
                              options_of(problem, segments), gradients, Write::overwrite);
}

// ---- Ring: queries stay, keys and values visit every rank ----

// Side by side, so that one message carries both.
struct KeysAndValues {
  Tensor both;

  [[nodiscard]] Tensor keys() const { return both.slice_columns(0, both.columns() / 2); }
  [[nodiscard]] Tensor values() const {
    return both.slice_columns(both.columns() / 2, both.columns() / 2);
  }
};

KeysAndValues join(const Context& context, const CoreState& state) {
  KeysAndValues joined{context.allocate(state.k.rows(), 2 * state.k.columns())};
  context.device().copy(state.k, joined.keys());
  context.device().copy(state.v, joined.values());
  return joined;
}

std::vector<AttentionSegment> segments_of_hop(const Context& context, const Boundaries& boundaries,
                                              int hop) {
  const int size = context.size(Group::cp);
  const int rank = context.index(Group::cp);
  return kernels::ring_segments(boundaries.real, boundaries.padded, size, rank,
                                (rank + size - hop) % size);
}

void ring_forward(Context& context, const CoreProblem& problem, CoreState& state) {
  kernels::Device& device = context.device();
  const Tensor merged = device.allocate(DType::f32, state.q.rows(), state.q.columns());
  state.lse = allocate_lse(context, problem, state.q);
  const Tensor hop_out = context.allocate_like(merged);
  const Tensor hop_lse = context.allocate_like(state.lse);
  KeysAndValues visiting = join(context, state);
  for (int hop = 0; hop < context.size(Group::cp); ++hop) {
    if (hop > 0) visiting.both = pass_around_ring(context, visiting.both, Group::cp);
    const auto segments = segments_of_hop(context, problem.boundaries, hop);
    kernels::attention(state.q, visiting.keys(), visiting.values(), options_of(problem, segments),
                       hop == 0 ? merged : hop_out, hop == 0 ? state.lse : hop_lse);
    if (hop > 0) kernels::attention_merge(hop_out, hop_lse, merged, state.lse);
  }
  state.out = merged;
  if (context.dtype() != DType::f32) {
    state.out = context.allocate_like(state.q);
    kernels::cast(merged, state.out);
  }
}

// The gradients of the keys and values travel with them, and one more hop brings them home.
void ring_backward(Context& context, const CoreProblem& problem, const CoreState& state,
                   const Tensor& grad_out, const AttentionGradients& gradients) {
  kernels::Device& device = context.device();
  KeysAndValues visiting = join(context, state);
  const Tensor grad_q = device.allocate(DType::f32, state.q.rows(), state.q.columns());
  KeysAndValues sums{device.allocate(DType::f32, visiting.both.rows(), visiting.both.columns())};
  for (int hop = 0; hop < context.size(Group::cp); ++hop) {
    if (hop > 0) visiting.both = pass_around_ring(context, visiting.both, Group::cp);
    const auto segments = segments_of_hop(context, problem.boundaries, hop);
    kernels::attention_backward(state.q, visiting.keys(), visiting.values(), state.out, state.lse,
                                grad_out, options_of(problem, segments),
                                {grad_q, sums.keys(), sums.values()},
                                hop == 0 ? Write::overwrite : Write::accumulate);
    sums.both = pass_around_ring(context, sums.both, Group::cp);
  }
  kernels::cast(grad_q, gradients.q);
  kernels::cast(sums.keys(), gradients.k);
  kernels::cast(sums.values(), gradients.v);
}

// ---- Ulysses: trade a share of the tokens for a share of the heads, and back ----

class HeadExchange {
 public:
  HeadExchange(Context& context, const Microbatch& batch)
      : context_(context), size_(context.size(Group::cp)) {
    std::vector<int32_t> rows;
    for (int rank = 0; rank < size_; ++rank) {
      const std::vector<int32_t> own = batch.whole_rows_of_cp_rank(rank);
      rows.insert(rows.end(), own.begin(), own.end());
    }
    whole_rows_ = kernels::from_ints(context.device(), rows);
  }

  [[nodiscard]] Tensor to_heads(const Tensor& x) const {
    const int64_t width = x.columns() / size_;
    const Tensor outgoing = context_.allocate(x.rows() * size_, width);
    for (int rank = 0; rank < size_; ++rank) {
      context_.device().copy(x.slice_columns(rank * width, width),
                             outgoing.slice_rows(rank * x.rows(), x.rows()));
    }
    Tensor whole = context_.allocate_like(outgoing);
    kernels::scatter_rows(all_to_all(context_, outgoing, Group::cp), whole_rows_, whole);
    return whole;
  }

  void to_tokens(const Tensor& whole, const Tensor& x) const {
    const Tensor outgoing = context_.allocate_like(whole);
    kernels::gather_rows(whole, whole_rows_, outgoing);
    const Tensor incoming = all_to_all(context_, outgoing, Group::cp);
    for (int rank = 0; rank < size_; ++rank) {
      context_.device().copy(incoming.slice_rows(rank * x.rows(), x.rows()),
                             x.slice_columns(rank * whole.columns(), whole.columns()));
    }
  }

 private:
  Context& context_;
  int size_;
  // For each rank's rows in turn, the row in the unsplit microbatch.
  Tensor whole_rows_;
};

bool uses_ulysses(const Context& context) {
  return context.layout().cp > 1 && context.layout().cp_comm == CpComm::all_to_all;
}

}  // namespace

Tensor core_forward(Context& context, const CoreProblem& problem, const Tensor& q, const Tensor& k,
                    const Tensor& v, CoreState& state) {
  if (uses_ulysses(context)) {
    const HeadExchange exchange(context, problem.batch);
    state = {exchange.to_heads(q), exchange.to_heads(k), exchange.to_heads(v)};
    whole_forward(context, problem, state);
    Tensor out = context.allocate_like(q);
    exchange.to_tokens(state.out, out);
    return out;
  }
  state = {q, k, v};
  if (context.layout().cp > 1) {
    ring_forward(context, problem, state);
  } else {
    whole_forward(context, problem, state);
  }
  return state.out;
}

void core_backward(Context& context, const CoreProblem& problem, const CoreState& state,
                   const Tensor& grad_out, const AttentionGradients& gradients) {
  if (uses_ulysses(context)) {
    const HeadExchange exchange(context, problem.batch);
    const AttentionGradients whole{context.allocate_like(state.q), context.allocate_like(state.k),
                                   context.allocate_like(state.v)};
    whole_backward(problem, state, exchange.to_heads(grad_out), whole);
    exchange.to_tokens(whole.q, gradients.q);
    exchange.to_tokens(whole.k, gradients.k);
    exchange.to_tokens(whole.v, gradients.v);
  } else if (context.layout().cp > 1) {
    ring_backward(context, problem, state, grad_out, gradients);
  } else {
    whole_backward(problem, state, grad_out, gradients);
  }
}

}  // namespace rankscope::runtime
