#include <cmath>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

float token_weight(const Tensor& labels, const Tensor& mask, int64_t token) {
  const float counted = data<int32_t>(labels)[token] >= 0 ? 1 : 0;
  return mask.defined() ? counted * data<float>(mask)[token] : counted;
}

void cross_entropy_local(const Tensor& logits, const Tensor& labels, VocabularyShard shard,
                         const Tensor& max, const Tensor& sums) {
  const Routines& simd = CpuDevice::of(logits).simd();
  const FloatRows in(logits);
  const int64_t n = shard.real_columns(logits);
  launch_rows("cross_entropy_local", logits, 1, [&](int64_t token, Scratch scratch) {
    const float* row = in.read({token, 0, n}, scratch[0]);
    const float largest = simd.max(row, n);
    // Blocks keep the rounding of a large vocabulary's sum at that of a small one.
    double sum = 0;
    for (int64_t first = 0; first < n; first += RowSpans::longest) {
      sum += simd.sum_of_exp(row + first, largest, std::min(RowSpans::longest, n - first));
    }
    const int64_t column = data<int32_t>(labels)[token] - shard.first_id;
    const bool missed_nan = std::isnan(sum) && std::isfinite(largest);
    data<float>(max)[token] = missed_nan ? NAN : largest;
    *data<float>(sums, token, 0) = static_cast<float>(sum);
    *data<float>(sums, token, 1) = column >= 0 && column < n ? row[column] : 0;
  });
}

void cross_entropy_rescale(const Tensor& local_max, const Tensor& global_max, const Tensor& sums) {
  launch_rows("cross_entropy_rescale", sums, 0, [&](int64_t token, Scratch /*scratch*/) {
    *data<float>(sums, token) *=
        std::exp(data<float>(local_max)[token] - data<float>(global_max)[token]);
  });
}

void cross_entropy_loss(const Tensor& max, const Tensor& sums, const Tensor& labels,
                        const Tensor& mask, const Tensor& token_losses, const Tensor& totals) {
  CpuDevice::of(totals).launch("cross_entropy_loss", 1, {}, [&](int64_t /*task*/, Scratch) {
    double loss_sum = 0;
    double weight_sum = 0;
    for (int64_t token = 0; token < labels.size(); ++token) {
      const float* sum_and_target = data<float>(sums, token);
      const float weight = token_weight(labels, mask, token);
      const float loss =
          weight * ((data<float>(max)[token] - sum_and_target[1]) + std::log(sum_and_target[0]));
      data<float>(token_losses)[token] = loss;
      loss_sum += loss;
      weight_sum += weight;
    }
    data<float>(totals)[0] = static_cast<float>(loss_sum);
    data<float>(totals)[1] = static_cast<float>(weight_sum);
  });
}

void cross_entropy_backward(const Tensor& logits, const Tensor& labels, const Tensor& mask,
                            VocabularyShard shard, const Tensor& max, const Tensor& sums,
                            float factor, const Tensor& grad_logits) {
  const Routines& simd = CpuDevice::of(logits).simd();
  const FloatRows in(logits), out(grad_logits);
  const int64_t n = shard.real_columns(logits);
  launch_spans("cross_entropy_backward", logits, 1, [&](RowSpan row_span, Scratch scratch) {
    const int64_t token = row_span.row;
    const int64_t real = std::clamp<int64_t>(n - row_span.first, 0, row_span.count);
    const float weight = factor * token_weight(labels, mask, token);
    float* grad = out.destination(row_span, scratch[0]);
    simd.scaled_exp(in.read({token, row_span.first, real}, scratch[0]), data<float>(max)[token],
                    weight / *data<float>(sums, token), real, grad);
    std::fill(grad + real, grad + row_span.count, 0.0F);
    const int64_t column = data<int32_t>(labels)[token] - shard.first_id - row_span.first;
    if (column >= 0 && column < real) grad[column] -= weight;
    out.write(row_span, grad);
  });
}

}  // namespace

void add_cross_entropy_kernels(KernelTable& table) {
  table.cross_entropy_local = cross_entropy_local;
  table.cross_entropy_rescale = cross_entropy_rescale;
  table.cross_entropy_loss = cross_entropy_loss;
  table.cross_entropy_backward = cross_entropy_backward;
}

}  // namespace rankscope::kernels::cpu
