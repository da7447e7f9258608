#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void sum_of_squares(const Tensor& x, const Tensor& total, Write write) {
  CpuDevice& device = CpuDevice::of(x);
  const Tensor values = x.contiguous() ? flat(x) : x;
  const FloatRows in(values);
  const Pieces pieces(values.rows(), values.columns());
  std::vector<double> partial_sums(pieces.tasks());
  const auto sum_pieces = [&](int64_t task, Scratch scratch) {
    double sum = 0;
    pieces.visit(task, [&](Piece piece) {
      sum += device.simd().sum_of_squares(in.read(piece, scratch[0]), piece.count);
    });
    partial_sums[task] = sum;
  };
  device.launch("sum_of_squares", pieces.tasks(), {1, Pieces::longest}, sum_pieces);
  double& result = *data<double>(total);
  result = std::accumulate(partial_sums.begin(), partial_sums.end(),
                           write == Write::accumulate ? result : 0.0);
}

void round_weight(const Tensor& weight, Piece piece, const Tensor& rounded_weight) {
  if (!rounded_weight.defined()) return;
  FloatRows(rounded_weight).write(piece, data<float>(weight, 0, piece.first));
}

// Without `update`, the weight moves at once.
void adamw(std::string_view kernel, const Tensor& grad, const AdamWOptions& options,
           const AdamWState& state, const Tensor& update, const Tensor& rounded_weight) {
  const Routines& simd = CpuDevice::of(grad).simd();
  const AdamWFactors factors = factors_of(options);
  launch_pieces(kernel, flat(grad), 0, [&](Piece piece, Scratch /*scratch*/) {
    const auto at = [&](const Tensor& tensor) { return data<float>(tensor, 0, piece.first); };
    simd.adamw(at(grad), factors, piece.count, at(state.weight), at(state.first_moment),
               at(state.second_moment), update.defined() ? at(update) : nullptr);
    round_weight(state.weight, piece, rounded_weight);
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
  launch_pieces("apply_update", flat(update), 0, [&](Piece piece, Scratch /*scratch*/) {
    auto* values = data<float>(weight, 0, piece.first);
    simd.add(values, data<float>(update, 0, piece.first), piece.count, values);
    round_weight(weight, piece, rounded_weight);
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
