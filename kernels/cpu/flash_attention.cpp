#include <cmath>
#include <limits>
#include <vector>

#include "kernels/cpu/attention_call.h"

namespace rankscope::kernels::cpu {
namespace {

// Queries are held transposed, in panels of simd.panel_width: [head_size][panel_width] each. Keys
// and values are read one number at a time, so they need no transposition and no padding.
// Each of these sizes is a multiple of the widest panel, 32.
constexpr int64_t key_tile = 96;
constexpr int64_t forward_queries = 256;
constexpr int64_t backward_queries = 64;

// Rows first to first + count - 1 of a segment.
struct Span {
  int64_t first = 0;
  int64_t count = 0;
};

int64_t keys_seen(const AttentionSegment& segment, Span queries) {
  return segment.causal ? std::min(segment.keys, queries.first + queries.count) : segment.keys;
}

// The part of a tile of keys that the panel starting at `first_query` sees; it may have no keys.
ScorePanel score_panel(const AttentionSegment& segment, Span keys, int64_t first_query,
                       int64_t width, float* scores, int64_t stride) {
  if (!segment.causal) return {scores, stride, keys.count, keys.count};
  const int64_t unmasked = first_query - keys.first + 1;
  return {scores, stride, std::min(keys.count, unmasked + width - 1), unmasked};
}

// scores[key][query] = rows[key] . panel[][query]
void multiply_scores(const AttentionCall& call, const float* rows, const float* panel,
                     const ScorePanel& shape, float* scores) {
  call.simd.multiply_panel({.a = rows,
                            .a_row_stride = call.head_size,
                            .a_depth_stride = 1,
                            .b = panel,
                            .b_stride = call.simd.panel_width,
                            .c = scores,
                            .c_stride = shape.stride,
                            .rows = shape.keys,
                            .depth = call.head_size});
}

// panel[][query] += the sum over the keys that it sees of weights[key][query] * rows[key]
void add_weighted_rows(const AttentionCall& call, const float* rows, const float* weights,
                       const ScorePanel& shape, float* panel) {
  call.simd.multiply_panel({.a = rows,
                            .a_row_stride = 1,
                            .a_depth_stride = call.head_size,
                            .b = weights,
                            .b_stride = shape.stride,
                            .c = panel,
                            .c_stride = call.simd.panel_width,
                            .rows = call.head_size,
                            .depth = shape.keys,
                            .unmasked = shape.unmasked,
                            .accumulate = true});
}

// The last panel's spare columns get zeros.
void rows_to_panels(const AttentionCall& call, const float* rows, int64_t stride, int64_t count,
                    float* panels) {
  const int64_t width = call.simd.panel_width;
  for (int64_t i = 0; i < count; i += width) {
    float* panel = panels + i * call.head_size;
    if (count - i < width) std::fill_n(panel, width * call.head_size, 0.0F);
    call.simd.transpose(rows + i * stride, stride, std::min(width, count - i), call.head_size,
                        panel, width);
  }
}

void panels_to_rows(const AttentionCall& call, const float* panels, int64_t count, float* rows) {
  const int64_t width = call.simd.panel_width;
  for (int64_t i = 0; i < count; i += width) {
    call.simd.transpose(panels + i * call.head_size, width, call.head_size,
                        std::min(width, count - i), rows + i * call.head_size, call.head_size);
  }
}

// One head of one block of queries.
class Forward {
 public:
  Forward(const AttentionCall& call, Arena& arena)
      : call_(call),
        n_(call.head_size),
        width_(call.simd.panel_width),
        capacity_(round_up(std::min(call.most_queries, forward_queries), width_)),
        rows_(arena.take(capacity_ * n_)),
        q_panels_(arena.take(capacity_ * n_)),
        out_panels_(arena.take(capacity_ * n_)),
        max_(arena.take(capacity_)),
        sum_(arena.take(capacity_)),
        k_(arena.take(key_tile * n_)),
        v_(arena.take(key_tile * n_)),
        scores_(arena.take(key_tile * width_)) {}

  void run(const AttentionSegment& segment, Span queries, int64_t head, const FloatRows& out,
           const Tensor& lse) {
    const int64_t first_row = segment.first_query + queries.first;
    const int64_t padded = round_up(queries.count, width_);
    call_.pack(call_.q, first_row, queries.count, head, rows_, n_);
    call_.simd.scale(rows_, call_.scale, queries.count * n_, rows_);
    rows_to_panels(call_, rows_, n_, queries.count, q_panels_);
    std::fill_n(out_panels_, padded * n_, 0.0F);
    std::fill_n(max_, padded, std::numeric_limits<float>::lowest());
    std::fill_n(sum_, padded, 0.0F);

    const int64_t end = keys_seen(segment, queries);
    for (int64_t first = 0; first < end; first += key_tile) {
      attend(segment, queries, {first, std::min(key_tile, end - first)}, head / call_.group);
    }

    panels_to_rows(call_, out_panels_, queries.count, rows_);
    for (int64_t i = 0; i < queries.count; ++i) {
      const RowSpan row_span = call_.head_of(first_row + i, head);
      float* result = out.destination(row_span, rows_ + i * n_);
      call_.simd.scale(rows_ + i * n_, 1 / sum_[i], n_, result);
      out.write(row_span, result);
      *data<float>(lse, first_row + i, head) = max_[i] + std::log(sum_[i]);
    }
  }

 private:
  void attend(const AttentionSegment& segment, Span queries, Span keys, int64_t kv_head) {
    call_.pack(call_.k, segment.first_key + keys.first, keys.count, kv_head, k_, n_);
    call_.pack(call_.v, segment.first_key + keys.first, keys.count, kv_head, v_, n_);
    for (int64_t i = 0; i < queries.count; i += width_) {
      const ScorePanel panel =
          score_panel(segment, keys, queries.first + i, width_, scores_, width_);
      if (panel.keys <= 0) continue;
      multiply_scores(call_, k_, q_panels_ + i * n_, panel, scores_);
      call_.simd.softmax_step(panel, max_ + i, sum_ + i, out_panels_ + i * n_, n_);
      add_weighted_rows(call_, v_, scores_, panel, out_panels_ + i * n_);
    }
  }

  const AttentionCall& call_;
  int64_t n_, width_, capacity_;
  float *rows_, *q_panels_, *out_panels_, *max_, *sum_, *k_, *v_, *scores_;
};

// One key head of one segment, with all the query heads that use it. Nobody else adds to those
// gradients, so they need no atomic operation and add up in a fixed order.
class Backward {
 public:
  Backward(const AttentionCall& call, const AttentionBackwardCall& arguments, Arena& arena)
      : call_(call),
        arguments_(arguments),
        n_(call.head_size),
        width_(call.simd.panel_width),
        stride_(round_up(n_, width_)),
        k_(arena.take(call.most_keys * n_)),
        v_(arena.take(call.most_keys * n_)),
        grad_k_(arena.take(call.most_keys * stride_)),
        grad_v_(arena.take(call.most_keys * stride_)),
        q_rows_(arena.take(backward_queries * stride_)),
        grad_out_rows_(arena.take(backward_queries * stride_)),
        q_panels_(arena.take(backward_queries * n_)),
        grad_out_panels_(arena.take(backward_queries * n_)),
        grad_q_panels_(arena.take(backward_queries * n_)),
        lse_(arena.take(backward_queries)),
        mean_(arena.take(backward_queries)),
        p_(arena.take(key_tile * backward_queries)),
        grad_scores_(arena.take(key_tile * backward_queries)),
        buffer_(arena.take(n_)) {}

  void run(const AttentionSegment& segment, int64_t kv_head) {
    call_.pack(call_.k, segment.first_key, segment.keys, kv_head, k_, n_);
    call_.pack(call_.v, segment.first_key, segment.keys, kv_head, v_, n_);
    std::fill_n(grad_k_, segment.keys * stride_, 0.0F);
    std::fill_n(grad_v_, segment.keys * stride_, 0.0F);
    for (int64_t first = 0; first < segment.queries; first += backward_queries) {
      const Span queries{first, std::min(backward_queries, segment.queries - first)};
      for (int64_t head = kv_head * call_.group; head < (kv_head + 1) * call_.group; ++head) {
        run_block(segment, queries, head);
      }
    }
    for (int64_t key = 0; key < segment.keys; ++key) {
      const RowSpan row_span = call_.head_of(segment.first_key + key, kv_head);
      arguments_.grad_k.write(row_span, grad_k_ + key * stride_, arguments_.write, buffer_);
      arguments_.grad_v.write(row_span, grad_v_ + key * stride_, arguments_.write, buffer_);
    }
  }

 private:
  void run_block(const AttentionSegment& segment, Span queries, int64_t head) {
    const int64_t first_row = segment.first_query + queries.first;
    load_queries(first_row, queries.count, head);
    const int64_t end = keys_seen(segment, queries);
    for (int64_t first = 0; first < end; first += key_tile) {
      const Span keys{first, std::min(key_tile, end - first)};
      add_query_gradients(segment, queries, keys);
      add_key_gradients(segment, queries, keys);
    }
    panels_to_rows(call_, grad_q_panels_, queries.count, q_rows_);
    call_.simd.scale(q_rows_, call_.scale, queries.count * n_, q_rows_);
    for (int64_t i = 0; i < queries.count; ++i) {
      arguments_.grad_q.write(call_.head_of(first_row + i, head), q_rows_ + i * n_,
                              arguments_.write, buffer_);
    }
  }

  void load_queries(int64_t first_row, int64_t count, int64_t head) {
    call_.pack(call_.q, first_row, count, head, q_rows_, stride_);
    call_.simd.scale(q_rows_, call_.scale, count * stride_, q_rows_);
    call_.pack(arguments_.grad_out, first_row, count, head, grad_out_rows_, stride_);
    rows_to_panels(call_, q_rows_, stride_, count, q_panels_);
    rows_to_panels(call_, grad_out_rows_, stride_, count, grad_out_panels_);
    std::fill_n(grad_q_panels_, round_up(count, width_) * n_, 0.0F);
    std::fill_n(lse_, backward_queries, 0.0F);
    std::fill_n(mean_, backward_queries, 0.0F);
    for (int64_t i = 0; i < count; ++i) {
      const float* out = arguments_.out.read(call_.head_of(first_row + i, head), buffer_);
      // The probabilities' gradients, averaged by the probabilities, come to grad_out . out.
      mean_[i] = call_.simd.dot(grad_out_rows_ + i * stride_, out, n_);
      lse_[i] = *data<float>(arguments_.lse, first_row + i, head);
    }
    finite_ = std::isfinite(call_.simd.dot(q_rows_, grad_out_rows_, count * stride_));
  }

  // Leaves the tile's probabilities in p_, and its scores' gradients in grad_scores_.
  void add_query_gradients(const AttentionSegment& segment, Span queries, Span keys) {
    const float* k = k_ + keys.first * n_;
    for (int64_t i = 0; i < queries.count; i += width_) {
      const ScorePanel panel =
          score_panel(segment, keys, queries.first + i, width_, p_ + i, backward_queries);
      if (panel.keys <= 0) continue;
      multiply_scores(call_, k, q_panels_ + i * n_, panel, p_ + i);
      multiply_scores(call_, v_ + keys.first * n_, grad_out_panels_ + i * n_, panel,
                      grad_scores_ + i);
      call_.simd.softmax_step_backward(panel, lse_ + i, mean_ + i, grad_scores_ + i);
      add_weighted_rows(call_, k, grad_scores_ + i, panel, grad_q_panels_ + i * n_);
    }
  }

  void add_key_gradients(const AttentionSegment& segment, Span queries, Span keys) {
    // Keys before the block's first query are seen by all its queries. The others go a panel at a
    // time, relying on the zeros above the diagonal; or singly, if those would meet a NaN or Inf.
    const int64_t seen_by_all = segment.causal
                                    ? std::clamp<int64_t>(queries.first - keys.first, 0, keys.count)
                                    : keys.count;
    add_key_rows(keys.first, {0, seen_by_all}, {0, queries.count});
    const int64_t step = finite_ ? width_ : 1;
    for (int64_t key = seen_by_all; key < keys.count; key += step) {
      const int64_t first_query = keys.first + key - queries.first;
      add_key_rows(keys.first, {key, std::min(step, keys.count - key)},
                   {first_query, queries.count - first_query});
    }
  }

  // `keys` counts from the tile's start, and `queries` from the block's.
  void add_key_rows(int64_t tile_start, Span keys, Span queries) {
    const auto add = [&](const float* weights, const float* rows, float* sums) {
      for (int64_t column = 0; column < n_; column += width_) {
        call_.simd.multiply_panel({.a = weights + keys.first * backward_queries + queries.first,
                                   .a_row_stride = backward_queries,
                                   .a_depth_stride = 1,
                                   .b = rows + queries.first * stride_ + column,
                                   .b_stride = stride_,
                                   .c = sums + (tile_start + keys.first) * stride_ + column,
                                   .c_stride = stride_,
                                   .rows = keys.count,
                                   .depth = queries.count,
                                   .accumulate = true});
      }
    };
    add(p_, grad_out_rows_, grad_v_);
    add(grad_scores_, q_rows_, grad_k_);
  }

  const AttentionCall& call_;
  const AttentionBackwardCall& arguments_;
  int64_t n_, width_;
  int64_t stride_;  // of the rows that are read or written as vectors
  float *k_, *v_, *grad_k_, *grad_v_;
  float *q_rows_, *grad_out_rows_, *q_panels_, *grad_out_panels_, *grad_q_panels_;
  float *lse_, *mean_, *p_, *grad_scores_, *buffer_;
  bool finite_ = true;  // the block's q and grad_out
};

void flash_attention(const Tensor& q, const Tensor& k, const Tensor& v,
                     const AttentionOptions& options, const Tensor& out, const Tensor& lse) {
  const AttentionCall call(q, k, v, options);
  const FloatRows out_rows(out);
  // Late blocks see the most keys, so they start first.
  std::vector<std::pair<const AttentionSegment*, Span>> blocks;
  for (const AttentionSegment& segment : call.segments) {
    for (int64_t block = ceil_div(segment.queries, forward_queries) - 1; block >= 0; --block) {
      const int64_t first = block * forward_queries;
      blocks.emplace_back(&segment,
                          Span{first, std::min(forward_queries, segment.queries - first)});
    }
  }
  Arena sizes;
  const Forward measured(call, sizes);
  call.device.launch(
      "flash_attention", std::ssize(blocks) * call.heads, {1, sizes.used()},
      [&](int64_t task, Scratch scratch) {
        Arena arena(scratch[0]);
        const auto [segment, queries] = blocks[task / call.heads];
        Forward(call, arena).run(*segment, queries, task % call.heads, out_rows, lse);
      });
  call.clear_idle_rows(out, lse);
}

void flash_attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                              const Tensor& lse, const Tensor& grad_out,
                              const AttentionOptions& options, const AttentionGradients& gradients,
                              Write write) {
  const AttentionCall call(q, k, v, options);
  const AttentionBackwardCall arguments(out, lse, grad_out, gradients, write);
  Arena sizes;
  const Backward measured(call, arguments, sizes);
  call.device.launch("flash_attention_backward", std::ssize(call.segments) * call.kv_heads,
                     {1, sizes.used()}, [&](int64_t task, Scratch scratch) {
                       Arena arena(scratch[0]);
                       Backward(call, arguments, arena)
                           .run(call.segments[task / call.kv_heads], task % call.kv_heads);
                     });
  call.clear_idle_rows(gradients, write);
}

}  // namespace

void add_flash_attention_kernels(KernelTable& table) {
  table.flash_attention = flash_attention;
  table.flash_attention_backward = flash_attention_backward;
}

}  // namespace rankscope::kernels::cpu
