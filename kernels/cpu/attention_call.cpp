#include "kernels/cpu/attention_call.h"

namespace rankscope::kernels::cpu {
namespace {

// Calls clear(row) for the rows outside every segment's range.
template <class Clear>
void for_idle_rows(std::vector<AttentionSegment> segments, int64_t AttentionSegment::* first,
                   int64_t AttentionSegment::* count, int64_t rows, const Clear& clear) {
  std::ranges::sort(segments, std::less(), first);
  int64_t row = 0;
  for (const AttentionSegment& segment : segments) {
    for (; row < segment.*first; ++row) clear(row);
    row += segment.*count;
  }
  for (; row < rows; ++row) clear(row);
}

}  // namespace

AttentionCall::AttentionCall(const Tensor& queries, const Tensor& keys, const Tensor& values,
                             const AttentionOptions& options)
    : device(CpuDevice::of(queries)),
      simd(device.simd()),
      q(queries),
      k(keys),
      v(values),
      head_size(options.head_size),
      heads(queries.columns() / head_size),
      kv_heads(keys.columns() / head_size),
      group(heads / kv_heads),
      scale(options.scale) {
  for (const AttentionSegment& segment : options.segments) {
    if (segment.queries == 0 || segment.keys == 0) continue;
    segments.push_back(segment);
    most_queries = std::max(most_queries, segment.queries);
    most_keys = std::max(most_keys, segment.keys);
  }
  std::ranges::sort(segments, std::greater(),
                    [](const AttentionSegment& segment) { return segment.queries * segment.keys; });
}

void AttentionCall::pack(const FloatRows& from, int64_t first_row, int64_t count, int64_t head,
                         float* to, int64_t stride) const {
  for (int64_t i = 0; i < count; ++i, to += stride) {
    if (i + prefetch_rows < count) from.prefetch(head_of(first_row + i + prefetch_rows, head));
    from.copy(head_of(first_row + i, head), to);
    std::fill(to + head_size, to + stride, 0.0F);
  }
}

void AttentionCall::clear_idle_rows(const Tensor& out, const Tensor& lse) const {
  const FloatRows rows(out);
  for_idle_rows(segments, &AttentionSegment::first_query, &AttentionSegment::queries, out.rows(),
                [&](int64_t row) {
                  rows.clear({row, 0, out.columns()});
                  std::fill_n(data<float>(lse, row), heads, no_keys_lse);
                });
}

void AttentionCall::clear_idle_rows(const AttentionGradients& gradients, Write write) const {
  if (write == Write::accumulate) return;
  const auto clear = [&](const Tensor& tensor, auto first, auto count) {
    const FloatRows rows(tensor);
    for_idle_rows(segments, first, count, tensor.rows(),
                  [&](int64_t row) { rows.clear({row, 0, tensor.columns()}); });
  };
  clear(gradients.q, &AttentionSegment::first_query, &AttentionSegment::queries);
  clear(gradients.k, &AttentionSegment::first_key, &AttentionSegment::keys);
  clear(gradients.v, &AttentionSegment::first_key, &AttentionSegment::keys);
}

}  // namespace rankscope::kernels::cpu
