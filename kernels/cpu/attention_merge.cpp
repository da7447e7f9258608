#include <cmath>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void attention_merge(const Tensor& step_out, const Tensor& step_lse, const Tensor& out,
                     const Tensor& lse) {
  const Routines& simd = CpuDevice::of(out).simd();
  const FloatRows step(step_out), running(out);
  const int64_t n = out.columns() / lse.columns();
  launch_rows("attention_merge", out, 2, [&](int64_t row, Scratch scratch) {
    for (int64_t head = 0; head < lse.columns(); ++head) {
      float& old_lse = *data<float>(lse, row, head);
      const float new_lse = *data<float>(step_lse, row, head);
      if (new_lse == no_keys_lse) continue;
      const float largest = std::max(old_lse, new_lse);
      const float old_share = std::exp(old_lse - largest);
      const float new_share = std::exp(new_lse - largest);
      const float total = old_share + new_share;
      old_lse = largest + std::log(total);

      const RowSpan row_span{row, head * n, n};
      float* result = running.destination(row_span, scratch[0]);
      simd.scale(running.read(row_span, scratch[0]), old_share / total, n, result);
      simd.add_scaled(step.read(row_span, scratch[1]), new_share / total, n, result);
      running.write(row_span, result);
    }
  });
}

}  // namespace

void add_attention_merge_kernel(KernelTable& table) { table.attention_merge = attention_merge; }

}  // namespace rankscope::kernels::cpu
