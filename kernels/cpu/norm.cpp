#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void rms_norm(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& y) {
  CpuDevice& device = CpuDevice::of(x);
  const int64_t n = weight.size();
  const FloatRows in(x), weights(weight), out(y);
  const RowBands bands(x.rows(), x.columns());
  device.launch("rms_norm", bands.tasks(), {2, n}, [&](int64_t task, Scratch scratch) {
    const float* w = weights.read({0, 0, n}, scratch[1]);
    for (int64_t row = bands.first(task); row < bands.end(task); ++row) {
      for (RowSpan group{row, 0, n}; group.first < x.columns(); group.first += n) {
        float* result = out.destination(group, scratch[0]);
        device.simd().rms_norm(in.read(group, scratch[0]), w, epsilon, n, result);
        out.write(group, result);
      }
    }
  });
}

void rms_norm_backward(const Tensor& x, const Tensor& weight, float epsilon, const Tensor& grad_y,
                       const Tensor& grad_x, const Tensor& grad_weight, Write write) {
  CpuDevice& device = CpuDevice::of(x);
  const int64_t n = weight.size();
  const FloatRows in(x), weights(weight), grad(grad_y), out(grad_x);
  const RowBands bands(x.rows(), x.columns(), /*least_rows=*/32);
  const Tensor partial_sums = device.allocate(DType::f32, bands.tasks(), n);
  device.launch("rms_norm_backward", bands.tasks(), {3, n}, [&](int64_t task, Scratch scratch) {
    const float* w = weights.read({0, 0, n}, scratch[2]);
    auto* sum = data<float>(partial_sums, task);
    std::fill_n(sum, n, 0.0F);
    for (int64_t row = bands.first(task); row < bands.end(task); ++row) {
      for (RowSpan group{row, 0, n}; group.first < x.columns(); group.first += n) {
        float* result = out.destination(group, scratch[0]);
        device.simd().rms_norm_backward(in.read(group, scratch[0]), w, epsilon,
                                        grad.read(group, scratch[1]), n, result, sum);
        out.write(group, result);
      }
    }
  });
  column_sums(partial_sums, grad_weight, write);
}

}  // namespace

void add_norm_kernels(KernelTable& table) {
  table.rms_norm = rms_norm;
  table.rms_norm_backward = rms_norm_backward;
}

}  // namespace rankscope::kernels::cpu
