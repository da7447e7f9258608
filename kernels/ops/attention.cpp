#include "kernels/ops/attention.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

constexpr int64_t flash_max_head_size = 256;
constexpr int flash_lowest_16_bit_sm = 80;
// Its fp32 score matrix then fills 1 GiB, and the backward pass needs two.
constexpr int64_t unfused_max_length = 16384;

void check_boundaries(const Contract& call, std::span<const int32_t> real,
                      std::span<const int32_t> padded) {
  call.require(!real.empty() && real.size() == padded.size(),
               "cu_seqlens has {} entries and cu_seqlens_padded {}, but both need one more than "
               "there are sequences",
               real.size(), padded.size());
  call.require(real[0] == 0 && padded[0] >= 0,
               "cu_seqlens starts at {} and cu_seqlens_padded at {}, not at 0", real[0], padded[0]);
  for (size_t i = 1; i < real.size(); ++i) {
    const int64_t length = int64_t{real[i]} - real[i - 1];
    const int64_t room = int64_t{padded[i]} - padded[i - 1];
    call.require(length >= 0 && length <= room,
                 "sequence {} has a length of {} and a padded length of {}", i - 1, length, room);
  }
}

AttentionProblem check_problem(Contract& call, const Tensor& q, const Tensor& k, const Tensor& v,
                               const Tensor& out, const Tensor& lse,
                               const AttentionOptions& options) {
  call.floats("q", q);
  call.floats("k", k);
  call.floats_like("v", v, k);
  call.floats_like("out", out, q);
  const int64_t head_size = options.head_size;
  call.require(head_size > 0 && q.columns() % head_size == 0 && k.columns() % head_size == 0,
               "q has {} columns and k {}, but both must be multiples of the head size {}",
               q.columns(), k.columns(), head_size);
  AttentionProblem problem{q.dtype(), q.columns() / head_size, k.columns() / head_size, head_size};
  call.matrix("lse", lse, DType::f32, q.rows(), problem.heads);

  int64_t free_query = 0;
  int64_t free_key = 0;
  for (size_t i = 0; i < options.segments.size(); ++i) {
    const AttentionSegment& segment = options.segments[i];
    const auto claim = [&](std::string_view name, int64_t first, int64_t count, int64_t& free,
                           int64_t rows) {
      call.require(first >= free && count >= 0 && count <= rows - first,
                   "segment {} wants {} rows of {} from row {}, but it has {} and the first free "
                   "one is {}",
                   i, count, name, first, rows, free);
      free = first + count;
      problem.longest_sequence = std::max(problem.longest_sequence, count);
    };
    claim("q", segment.first_query, segment.queries, free_query, q.rows());
    claim("k", segment.first_key, segment.keys, free_key, k.rows());
  }

  const auto reasons = attention_refusals(options.backend, problem, call.device().target());
  call.require(reasons.empty(), "the {} back end refuses: {}", name_of(options.backend),
               fmt::join(reasons, "; "));
  return problem;
}

}  // namespace

std::vector<AttentionSegment> packed_segments(std::span<const int32_t> cu_seqlens,
                                              std::span<const int32_t> cu_seqlens_padded) {
  check_boundaries(Contract("packed_segments"), cu_seqlens, cu_seqlens_padded);
  std::vector<AttentionSegment> segments;
  for (size_t i = 0; i + 1 < cu_seqlens.size(); ++i) {
    const int64_t first = cu_seqlens_padded[i];
    const int64_t length = cu_seqlens[i + 1] - cu_seqlens[i];
    if (length > 0) segments.push_back({first, length, first, length, /*causal=*/true});
  }
  return segments;
}

std::vector<AttentionSegment> ring_segments(std::span<const int32_t> cu_seqlens,
                                            std::span<const int32_t> cu_seqlens_padded, int cp_size,
                                            int query_rank, int key_rank) {
  const Contract call("ring_segments");
  call.require(std::min(query_rank, key_rank) >= 0 && std::max(query_rank, key_rank) < cp_size,
               "CP ranks {} and {} are not both among {}", query_rank, key_rank, cp_size);
  if (cp_size == 1) return packed_segments(cu_seqlens, cu_seqlens_padded);
  check_boundaries(call, cu_seqlens, cu_seqlens_padded);

  const int64_t chunks = 2 * int64_t{cp_size};
  std::vector<AttentionSegment> segments;
  for (size_t i = 0; i + 1 < cu_seqlens.size(); ++i) {
    const int64_t length = cu_seqlens[i + 1] - cu_seqlens[i];
    const int64_t room = cu_seqlens_padded[i + 1] - cu_seqlens_padded[i];
    call.require(room % chunks == 0,
                 "sequence {} has a padded length of {}, which is no multiple of 2 x CP = {}", i,
                 room, chunks);
    const int64_t chunk = room / chunks;
    const int64_t first = cu_seqlens_padded[i] / cp_size;
    // Padding ends a sequence, so a rank's real tokens come first among its rows.
    const auto real_in = [&](int64_t index) {
      return std::clamp<int64_t>(length - index * chunk, 0, chunk);
    };
    const auto early = [&](int rank) { return real_in(rank); };
    const auto late = [&](int rank) { return real_in(chunks - 1 - rank); };

    AttentionSegment segment{first, early(query_rank) + late(query_rank), first,
                             early(key_rank) + late(key_rank), query_rank == key_rank};
    if (key_rank < query_rank) {
      // Their early chunk precedes both of ours, and their late chunk follows both.
      segment.keys = early(key_rank);
    } else if (key_rank > query_rank) {
      // Both of their chunks lie between ours.
      segment.first_query += chunk;
      segment.queries = late(query_rank);
    }
    if (segment.queries > 0 && segment.keys > 0) segments.push_back(segment);
  }
  return segments;
}

std::string_view name_of(AttentionBackend backend) {
  return backend == AttentionBackend::flash ? "flash" : "unfused";
}

std::vector<std::string> attention_refusals(AttentionBackend backend,
                                            const AttentionProblem& problem, const Target& target) {
  std::vector<std::string> reasons;
  if (!is_storage_float(problem.dtype)) {
    reasons.push_back(fmt::format("{} is not fp32, bf16 or fp16", name_of(problem.dtype)));
  }
  if (problem.heads < 1 || problem.kv_heads < 1 || problem.heads % problem.kv_heads != 0) {
    reasons.push_back(fmt::format("{} heads cannot be shared evenly among {} key heads",
                                  problem.heads, problem.kv_heads));
  }
  if (problem.head_size < 1) {
    reasons.push_back(fmt::format("head size {} is below 1", problem.head_size));
  }

  if (backend == AttentionBackend::unfused) {
    if (problem.longest_sequence > unfused_max_length) {
      const auto length = static_cast<double>(problem.longest_sequence);
      reasons.push_back(fmt::format(
          "a sequence of {} tokens needs a score matrix of {:.1f} GiB for each head; the limit is "
          "{} tokens (1 GiB)",
          problem.longest_sequence, length * length * sizeof(float) / 0x1p30, unfused_max_length));
    }
    return reasons;
  }

  if (problem.head_size > flash_max_head_size) {
    reasons.push_back(
        fmt::format("head size {} is above {}", problem.head_size, flash_max_head_size));
  }
  // Only 16-bit types run on tensor cores.
  if (target.sm == 0 || size_of(problem.dtype) != 2) return reasons;
  if (target.sm < flash_lowest_16_bit_sm) {
    reasons.push_back(fmt::format("{} needs the tensor cores of sm_{} or later, not {}",
                                  name_of(problem.dtype), flash_lowest_16_bit_sm, target.name));
  }
  const auto tile = geometry::flash_tile(problem.head_size, geometry::FlashPass::keys);
  if (tile.shared_bytes > target.max_shared_bytes) {
    reasons.push_back(fmt::format(
        "head size {} in {} needs {} bytes of shared memory, but {} allows {}", problem.head_size,
        name_of(problem.dtype), tile.shared_bytes, target.name, target.max_shared_bytes));
  }
  return reasons;
}

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
               const Tensor& out, const Tensor& lse) {
  Contract call("attention");
  const AttentionProblem problem = check_problem(call, q, k, v, out, lse, options);
  plan_attention(call, problem, options, /*backward=*/false);
  const auto run = options.backend == AttentionBackend::flash ? call.kernels().flash_attention
                                                              : call.kernels().unfused_attention;
  run(q, k, v, options, out, lse);
}

void attention_merge(const Tensor& step_out, const Tensor& step_lse, const Tensor& out,
                     const Tensor& lse) {
  Contract call("attention_merge");
  call.floats("out", out);
  call.floats_like("step_out", step_out, out);
  call.matrix("lse", lse, DType::f32, out.rows());
  call.matrix("step_lse", step_lse, DType::f32, lse.rows(), lse.columns());
  call.require(lse.columns() > 0 && out.columns() % lse.columns() == 0,
               "out has {} columns, which is no multiple of lse's {} heads", out.columns(),
               lse.columns());
  plan_launch(call, geometry::heads(call.operation(), lse.size()));
  call.kernels().attention_merge(step_out, step_lse, out, lse);
}

void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                        const Tensor& lse, const Tensor& grad_out, const AttentionOptions& options,
                        const AttentionGradients& gradients, Write write) {
  Contract call("attention_backward");
  const AttentionProblem problem = check_problem(call, q, k, v, out, lse, options);
  call.floats_like("grad_out", grad_out, q);
  call.floats_like("the gradient of q", gradients.q, q);
  call.floats_like("the gradient of k", gradients.k, k);
  call.floats_like("the gradient of v", gradients.v, v);
  plan_attention(call, problem, options, /*backward=*/true);
  const auto run = options.backend == AttentionBackend::flash
                       ? call.kernels().flash_attention_backward
                       : call.kernels().unfused_attention_backward;
  run(q, k, v, out, lse, grad_out, options, gradients, write);
}

}  // namespace rankscope::kernels
