#include <numeric>
#include <vector>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void sum_of_squares(const Tensor& x, const Tensor& total, Write write) {
  CpuDevice& device = CpuDevice::of(x);
  const Tensor values = x.contiguous() ? flat(x) : x;
  const FloatRows in(values);
  const RowSpans row_spans(values.rows(), values.columns());
  std::vector<double> partial_sums(row_spans.tasks());
  const auto sum_spans = [&](int64_t task, Scratch scratch) {
    double sum = 0;
    row_spans.visit(task, [&](RowSpan row_span) {
      sum += device.simd().sum_of_squares(in.read(row_span, scratch[0]), row_span.count);
    });
    partial_sums[task] = sum;
  };
  device.launch("sum_of_squares", row_spans.tasks(), {1, RowSpans::longest}, sum_spans);
  double& result = *data<double>(total);
  result = std::accumulate(partial_sums.begin(), partial_sums.end(),
                           write == Write::accumulate ? result : 0.0);
}

void round_weight(const Tensor& weight, RowSpan row_span, const Tensor& rounded_weight) {
  if (!rounded_weight.defined()) return;
  FloatRows(rounded_weight).write(row_span, data<float>(weight, 0, row_span.first));
}

// Without `update`, the weight moves at once.
void adamw(std::string_view kernel, const Tensor& grad, const AdamWOptions& options,
           const AdamWState& state, const Tensor& update, const Tensor& rounded_weight) {
  const Routines& simd = CpuDevice::of(grad).simd();
  const AdamWFactors factors = factors_of(options);
  launch_spans(kernel, flat(grad), 0, [&](RowSpan row_span, Scratch /*scratch*/) {
    const auto at = [&](const Tensor& tensor) { return data<float>(tensor, 0, row_span.first); };
    simd.adamw(at(grad), factors, row_span.count, at(state.weight), at(state.first_moment),
               at(state.second_moment), update.defined() ? at(update) : nullptr);
    round_weight(state.weight, row_span, rounded_weight);
  });
}

void adamw_update(const Tensor& grad, const AdamWOptions& options, const AdamWState& state,
                  const Tensor& update) {
  adamw("adamw_update", grad, options, state, update, Tensor());
}

void adamw_step(const Tensor& grad, const AdamWOptions& options, const AdamWState& state,
                const Tensor& rounded_weight) {
  adamw("adamw_step", grad, options, state, Tensor(), rounded_weight);
}

void apply_update(const Tensor& update, const Tensor& weight, const Tensor& rounded_weight) {
  const Routines& simd = CpuDevice::of(update).simd();
  launch_spans("apply_update", flat(update), 0, [&](RowSpan row_span, Scratch /*scratch*/) {
    auto* values = data<float>(weight, 0, row_span.first);
    simd.add(values, data<float>(update, 0, row_span.first), row_span.count, values);
    round_weight(weight, row_span, rounded_weight);
  });
}

}  // namespace

void add_optimizer_kernels(KernelTable& table) {
  table.sum_of_squares = sum_of_squares;
  table.adamw_update = adamw_update;
  table.apply_update = apply_update;
  table.adamw_step = adamw_step;
}

}  // namespace rankscope::kernels::cpu
