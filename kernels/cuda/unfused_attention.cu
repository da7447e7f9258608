// Matrix products around one head's whole score matrix.
#include <cfloat>

#include "kernels/cuda/attention.cuh"

namespace rankscope::kernels::cuda {
namespace {

// A block turns one row of scores into probabilities. Given the gradient of those, it uses the
// stored log-sum-exp, and turns that gradient into the scores'.
struct SoftmaxRow {
  Matrix<float> scores, grad, lse, delta;
  int64_t keys;
  bool causal;
  float scale;

  __device__ void operator()() const {
    const int64_t row = blockIdx.x;
    const int64_t seen = causal && row < keys ? row + 1 : keys;
    float shift = -FLT_MAX;
    float total = 1;
    if (grad.data != nullptr) {
      shift = lse(row, 0);
    } else {
      for (int64_t key = threadIdx.x; key < seen; key += blockDim.x)
        shift = fmaxf(shift, scale * scores(row, key));
      shift = block_reduce(shift, Max());
      total = 0;
      for (int64_t key = threadIdx.x; key < seen; key += blockDim.x)
        total += expf(scale * scores(row, key) - shift);
      total = block_reduce(total, Sum());
      if (threadIdx.x == 0) lse(row, 0) = shift + logf(total);
    }
    for (int64_t key = threadIdx.x; key < keys; key += blockDim.x) {
      const float p = key < seen ? expf(scale * scores(row, key) - shift) / total : 0;
      scores(row, key) = p;
      if (grad.data != nullptr)
        grad(row, key) = key < seen ? scale * p * (grad(row, key) - delta(row, 0)) : 0;
    }
  }
};

// One head of one segment.
struct Head {
  AttentionSegment segment;
  int64_t index, kv_index, size;

  [[nodiscard]] Tensor queries(const Tensor& x) const {
    return x.slice_rows(segment.first_query, segment.queries).slice_columns(index * size, size);
  }
  [[nodiscard]] Tensor keys(const Tensor& x) const {
    return x.slice_rows(segment.first_key, segment.keys).slice_columns(kv_index * size, size);
  }
  [[nodiscard]] Matrix<float> column(const Tensor& x) const {
    return Matrix<float>(
        x.slice_rows(segment.first_query, segment.queries).slice_columns(index, 1));
  }
  [[nodiscard]] Tensor products(const Tensor& by_query, const Tensor& by_key) const {
    Tensor result = by_query.device().allocate(DType::f32, segment.queries, segment.keys);
    multiply("unfused_attention_scores",
             {.a = queries(by_query), .b = keys(by_key), .c = result, .transpose_b = true},
             Write::overwrite);
    return result;
  }
};

template <class Visit>
void for_each_head(const Tensor& q, const Tensor& k, const AttentionOptions& options,
                   const Visit& visit) {
  const int64_t group = q.columns() / k.columns();
  for (const AttentionSegment& segment : options.segments) {
    if (segment.queries == 0 || segment.keys == 0) continue;
    for (int64_t head = 0; head < q.columns() / options.head_size; ++head)
      visit(Head{segment, head, head / group, options.head_size});
  }
}

void unfused_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionOptions& options, const Tensor& out, const Tensor& lse) {
  q.device().fill(out, 0);
  q.device().fill(lse, no_keys_lse);
  for_each_head(q, k, options, [&](const Head& head) {
    const Tensor p = head.products(q, k);
    launch(q, geometry::rows("unfused_attention_softmax", p.rows(), p.columns()),
           SoftmaxRow{Matrix<float>(p),
                      {},
                      head.column(lse),
                      {},
                      p.columns(),
                      head.segment.causal,
                      options.scale});
    multiply("unfused_attention_values", {.a = p, .b = head.keys(v), .c = head.queries(out)},
             Write::overwrite);
  });
}

void unfused_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                const Tensor& out, const Tensor& lse, const Tensor& grad_out,
                                const AttentionOptions& options,
                                const AttentionGradients& gradients, Write write) {
  // Heads that share keys add up in fp32, so that each result is rounded once.
  const auto zeros = [](const Tensor& x) {
    return x.device().zeros(DType::f32, x.rows(), x.columns());
  };
  const AttentionGradients sums{zeros(q), zeros(k), zeros(v)};
  const Tensor delta = attention_delta(out, grad_out, lse.columns());
  for_each_head(q, k, options, [&](const Head& head) {
    const Tensor p = head.products(q, k);
    const Tensor grad = head.products(grad_out, v);
    launch(q, geometry::rows("unfused_attention_softmax_backward", p.rows(), p.columns()),
           SoftmaxRow{Matrix<float>(p), Matrix<float>(grad), head.column(lse), head.column(delta),
                      p.columns(), head.segment.causal, options.scale});
    for (const Product& product :
         {Product{.a = grad, .b = head.keys(k), .c = head.queries(sums.q)},
          Product{.a = grad, .b = head.queries(q), .c = head.keys(sums.k), .transpose_a = true},
          Product{
              .a = p, .b = head.queries(grad_out), .c = head.keys(sums.v), .transpose_a = true}}) {
      multiply("unfused_attention_gradients", product, Write::accumulate);
    }
  });
  convert(sums.q, gradients.q, write);
  convert(sums.k, gradients.k, write);
  convert(sums.v, gradients.v, write);
}

}  // namespace

void add_unfused_attention_kernels(KernelTable& table) {
  table.unfused_attention = unfused_attention;
  table.unfused_attention_backward = unfused_attention_backward;
}

}  // namespace rankscope::kernels::cuda
