#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/core/launch.h"
#include "kernels/core/tensor.h"

namespace rankscope::kernels {

// Rows of queries and the rows of keys that they see: all of them, or if causal, query i sees keys
// 0 to i. The segments of one call are in order and share no query row and no key row.
struct AttentionSegment {
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
  bool causal = true;
};

// Causal attention within whole packed sequences: no context parallelism, or Ulysses after its
// exchange. cu_seqlens accumulates real lengths, and cu_seqlens_padded gives the first rows.
std::vector<AttentionSegment> packed_segments(std::span<const int32_t> cu_seqlens,
                                              std::span<const int32_t> cu_seqlens_padded);

// One step of zigzag ring attention: the queries of one rank against the keys of another. The
// boundaries are global, and every padded length is a multiple of 2 cp_size.
std::vector<AttentionSegment> ring_segments(std::span<const int32_t> cu_seqlens,
                                            std::span<const int32_t> cu_seqlens_padded, int cp_size,
                                            int query_rank, int key_rank);

enum class AttentionBackend : uint8_t {
  flash,    // tiled; memory is linear in the length
  unfused,  // matrix products around one head's whole score matrix
};

// In order of preference.
inline constexpr std::array attention_backends{AttentionBackend::flash, AttentionBackend::unfused};

std::string_view name_of(AttentionBackend backend);

struct AttentionProblem {
  DType dtype = DType::f32;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t longest_sequence = 0;  // the most queries or keys in one segment
};

// Every reason why the back end cannot run the problem on the target. None means that it can.
std::vector<std::string> attention_refusals(AttentionBackend backend,
                                            const AttentionProblem& problem, const Target& target);

struct AttentionOptions {
  std::span<const AttentionSegment> segments;  // on the host
  int64_t head_size = 0;
  float scale = 0;  // of the scores; usually 1 / sqrt(head_size)
  AttentionBackend backend = AttentionBackend::flash;
};

// The log-sum-exp of a query that sees no key. It is finite, so that padding raises no alarm.
inline constexpr float no_keys_lse = std::numeric_limits<float>::lowest();

// Floats: q, out [query rows, heads * head_size]; k, v [key rows, kv_heads * head_size].
// lse: fp32 [query rows, heads]. Head h uses key head h / (heads / kv_heads).
// Rows of no segment are never read; they get zeros and no_keys_lse. With `flash`, a NaN or Inf
// reaches only the queries that see it, and in the backward pass only the keys that those see.
// With `unfused`, it can reach its whole segment.
void attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
               const Tensor& out, const Tensor& lse);

// Folds one ring step's result into the running out and lse, which start as the first step's.
// Keep `out` in fp32 until the last step.
void attention_merge(const Tensor& step_out, const Tensor& step_lse, const Tensor& out,
                     const Tensor& lse);

struct AttentionGradients {
  Tensor q, k, v;  // floats, shaped as the inputs
};

// For a ring, call it for each step with the merged out and lse, and accumulate in fp32: that
// includes the merge's own derivative. Rows of no segment have a gradient of zero.
void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                        const Tensor& lse, const Tensor& grad_out, const AttentionOptions& options,
                        const AttentionGradients& gradients, Write write);

}  // namespace rankscope::kernels
