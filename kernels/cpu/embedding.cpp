#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void embedding(const Tensor& table, int64_t first_id, const Tensor& ids, const Tensor& y) {
  const FloatRows in(table), out(y);
  launch_spans("embedding", y, 1, [&](RowSpan row_span, Scratch scratch) {
    const int64_t row = data<int32_t>(ids)[row_span.row] - first_id;
    if (row < 0 || row >= table.rows()) return out.clear(row_span);
    out.write(row_span, in.read({row, row_span.first, row_span.count}, scratch[0]));
  });
}

// Tasks own columns, not tokens, so repeated ids need no lock and add up in a fixed order.
void embedding_backward(const Tensor& grad_y, int64_t first_id, const Tensor& ids,
                        const Tensor& grad_table) {
  constexpr int64_t band = 256;
  CpuDevice& device = CpuDevice::of(grad_y);
  const FloatRows grad(grad_y);
  const auto add_band = [&](int64_t task, Scratch scratch) {
    const int64_t first = task * band;
    const int64_t n = std::min(band, grad_y.columns() - first);
    for (int64_t token = 0; token < grad_y.rows(); ++token) {
      const int64_t row = data<int32_t>(ids)[token] - first_id;
      if (row < 0 || row >= grad_table.rows()) continue;
      auto* sum = data<float>(grad_table, row, first);
      device.simd().add(sum, grad.read({token, first, n}, scratch[0]), n, sum);
    }
  };
  device.launch("embedding_backward", ceil_div(grad_y.columns(), band), {1, band}, add_band);
}

}  // namespace

void add_embedding_kernels(KernelTable& table) {
  table.embedding = embedding;
  table.embedding_backward = embedding_backward;
}

}  // namespace rankscope::kernels::cpu
