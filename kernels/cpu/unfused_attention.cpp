#include <cmath>

#include "kernels/cpu/attention_call.h"
#include "kernels/cpu/blas.h"

namespace rankscope::kernels::cpu {
namespace {

// Fewer tasks run at once if their score matrices together would pass this many floats (2 GiB).
constexpr int64_t workspace_floats = int64_t{1} << 29;

// One key head of one segment, as plain matrix products around a softmax.
class Unfused {
 public:
  Unfused(const AttentionCall& call, bool backward, Arena& arena)
      : call_(call),
        n_(call.head_size),
        q_(arena.take(call.most_queries * n_)),
        k_(arena.take(call.most_keys * n_)),
        v_(arena.take(call.most_keys * n_)),
        rows_(arena.take(call.most_queries * n_)),
        p_(arena.take(call.most_queries * call.most_keys)),
        grad_scores_(arena.take(backward ? call.most_queries * call.most_keys : 0)),
        grad_k_(arena.take(backward ? call.most_keys * n_ : 0)),
        grad_v_(arena.take(backward ? call.most_keys * n_ : 0)),
        buffer_(arena.take(n_)) {}

  void forward(const AttentionSegment& segment, int64_t kv_head, const FloatRows& out,
               const Tensor& lse) {
    const auto [first_query, queries, first_key, keys, causal] = segment;
    load_keys(segment, kv_head);
    for (int64_t head = kv_head * call_.group; head < (kv_head + 1) * call_.group; ++head) {
      compute_scores(segment, head);
      for (int64_t i = 0; i < queries; ++i) {
        float* row = p_ + i * keys;
        const int64_t seen = causal ? std::min(keys, i + 1) : keys;
        const float largest = call_.simd.max(row, seen);
        const float sum = call_.simd.scaled_exp(row, largest, 1, seen, row);
        call_.simd.scale(row, 1 / sum, seen, row);
        std::fill(row + seen, row + keys, 0.0F);
        *data<float>(lse, first_query + i, head) = largest + std::log(sum);
      }
      blas_multiply({queries, n_, keys}, {p_, keys}, {v_, n_}, rows_, n_, false);
      for (int64_t i = 0; i < queries; ++i) {
        out.write(call_.head_of(first_query + i, head), rows_ + i * n_);
      }
    }
  }

  void backward(const AttentionSegment& segment, int64_t kv_head,
                const AttentionBackwardCall& arguments) {
    const auto [first_query, queries, first_key, keys, causal] = segment;
    load_keys(segment, kv_head);
    for (int64_t member = 0; member < call_.group; ++member) {
      const int64_t head = kv_head * call_.group + member;
      compute_scores(segment, head);
      call_.pack(arguments.grad_out, first_query, queries, head, rows_, n_);
      blas_multiply({queries, keys, n_}, {rows_, n_}, {v_, n_, true}, grad_scores_, keys, false);
      for (int64_t i = 0; i < queries; ++i) {
        float* p = p_ + i * keys;
        float* grad = grad_scores_ + i * keys;
        const int64_t seen = causal ? std::min(keys, i + 1) : keys;
        const float* out = arguments.out.read(call_.head_of(first_query + i, head), buffer_);
        call_.simd.scaled_exp(p, *data<float>(arguments.lse, first_query + i, head), 1, seen, p);
        call_.simd.softmax_backward(p, grad, call_.simd.dot(rows_ + i * n_, out, n_), seen, grad);
        std::fill(p + seen, p + keys, 0.0F);
        std::fill(grad + seen, grad + keys, 0.0F);
      }
      blas_multiply({keys, n_, queries}, {p_, keys, true}, {rows_, n_}, grad_v_, n_, member > 0);
      blas_multiply({keys, n_, queries}, {grad_scores_, keys, true}, {q_, n_}, grad_k_, n_,
                    member > 0);
      blas_multiply({queries, n_, keys}, {grad_scores_, keys}, {k_, n_}, rows_, n_, false);
      call_.simd.scale(rows_, call_.scale, queries * n_, rows_);
      for (int64_t i = 0; i < queries; ++i) {
        arguments.grad_q.write(call_.head_of(first_query + i, head), rows_ + i * n_,
                               arguments.write, buffer_);
      }
    }
    for (int64_t key = 0; key < keys; ++key) {
      const RowSpan row_span = call_.head_of(first_key + key, kv_head);
      arguments.grad_k.write(row_span, grad_k_ + key * n_, arguments.write, buffer_);
      arguments.grad_v.write(row_span, grad_v_ + key * n_, arguments.write, buffer_);
    }
  }

 private:
  void load_keys(const AttentionSegment& segment, int64_t kv_head) {
    call_.pack(call_.k, segment.first_key, segment.keys, kv_head, k_, n_);
    call_.pack(call_.v, segment.first_key, segment.keys, kv_head, v_, n_);
  }

  void compute_scores(const AttentionSegment& segment, int64_t head) {
    call_.pack(call_.q, segment.first_query, segment.queries, head, q_, n_);
    call_.simd.scale(q_, call_.scale, segment.queries * n_, q_);
    blas_multiply({segment.queries, segment.keys, n_}, {q_, n_}, {k_, n_, true}, p_, segment.keys,
                  false);
  }

  const AttentionCall& call_;
  int64_t n_;
  float *q_, *k_, *v_, *rows_, *p_, *grad_scores_, *grad_k_, *grad_v_, *buffer_;
};

// Runs body(workspace, segment, kv_head) for each key head of each segment.
template <class Body>
void launch_heads(std::string_view kernel, const AttentionCall& call, bool backward,
                  const Body& body) {
  Arena sizes;
  const Unfused measured(call, backward, sizes);
  const int64_t items = std::ssize(call.segments) * call.kv_heads;
  const int64_t tasks = std::min(items, std::max<int64_t>(1, workspace_floats / sizes.used()));
  call.device.launch(kernel, tasks, {1, sizes.used()}, [&](int64_t task, Scratch scratch) {
    Arena arena(scratch[0]);
    Unfused workspace(call, backward, arena);
    for (int64_t item = task; item < items; item += tasks) {
      body(workspace, call.segments[item / call.kv_heads], item % call.kv_heads);
    }
  });
}

void unfused_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionOptions& options, const Tensor& out, const Tensor& lse) {
  const AttentionCall call(q, k, v, options);
  const FloatRows out_rows(out);
  launch_heads("unfused_attention", call, /*backward=*/false,
               [&](Unfused& workspace, const AttentionSegment& segment, int64_t kv_head) {
                 workspace.forward(segment, kv_head, out_rows, lse);
               });
  call.clear_idle_rows(out, lse);
}

void unfused_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                const Tensor& out, const Tensor& lse, const Tensor& grad_out,
                                const AttentionOptions& options,
                                const AttentionGradients& gradients, Write write) {
  const AttentionCall call(q, k, v, options);
  const AttentionBackwardCall arguments(out, lse, grad_out, gradients, write);
  launch_heads("unfused_attention_backward", call, /*backward=*/true,
               [&](Unfused& workspace, const AttentionSegment& segment, int64_t kv_head) {
                 workspace.backward(segment, kv_head, arguments);
               });
  call.clear_idle_rows(gradients, write);
}

}  // namespace

void add_unfused_attention_kernels(KernelTable& table) {
  table.unfused_attention = unfused_attention;
  table.unfused_attention_backward = unfused_attention_backward;
}

}  // namespace rankscope::kernels::cpu
