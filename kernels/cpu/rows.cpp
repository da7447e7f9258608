#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {

void column_sums(const Tensor& x, const Tensor& sums, Write write) {
  constexpr int64_t band = 256;
  // Summing in two levels keeps the rounding of a long column small.
  constexpr int64_t block_rows = 64;
  CpuDevice& device = CpuDevice::of(x);
  const Routines& simd = device.simd();
  const FloatRows rows(x);
  const auto sum_band = [&](int64_t task, Scratch scratch) {
    const int64_t first = task * band;
    const int64_t n = std::min(band, x.columns() - first);
    float* total = data<float>(sums) + first;
    float* block = scratch[0];
    if (write == Write::overwrite) std::fill_n(total, n, 0.0F);
    for (int64_t start = 0; start < x.rows(); start += block_rows) {
      std::fill_n(block, n, 0.0F);
      for (int64_t row = start; row < std::min(x.rows(), start + block_rows); ++row) {
        simd.add(block, rows.read({row, first, n}, scratch[1]), n, block);
      }
      simd.add(total, block, n, total);
    }
  };
  device.launch("column_sums", ceil_div(x.columns(), band), {2, band}, sum_band);
}

}  // namespace rankscope::kernels::cpu
