// The fingerprint's vectorised inner loops. They work on one row of a panel: a run of whole blocks
// of consecutive global columns.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/fingerprint/fingerprint.h"
#include "kernels/fingerprint/keys.h"

namespace rankscope::kernels {

// With the buckets, a panel's tables fit a 32 KiB cache.
inline constexpr size_t panel_columns = 1024;

// Running sums in float. The caller folds them into doubles before their rounding matters.
struct alignas(64) PanelSums {
  float buckets[keys::buckets][keys::block_columns];
  float columns[panel_columns];
  float min[keys::block_columns];
  float max[keys::block_columns];
  float sum[keys::block_columns];
  float sum_of_squares[keys::block_columns];
  uint32_t zeros[keys::block_columns];
};

struct alignas(64) Panel {
  float weights[panel_columns];
  // One block longer, because the odd columns are loaded one element ahead.
  uint32_t hash_factors[panel_columns + keys::block_columns];
  uint64_t first_column;
  size_t columns;
};

struct RowSums {
  float projection;
  uint64_t hash;
};

// Only fp32, bf16 and fp16 go into `add_row` and `is_finite`. Rows need no alignment.
struct RowKernels {
  const char* name;
  void (*fill_panel)(Panel& panel);
  // An integer that a float cannot hold exactly becomes NaN, which `add_row` then turns down.
  void (*integers_to_floats)(DType dtype, const void* row, size_t columns, float* out);
  // Returns false, having changed nothing, if float sums of this row would overflow, underflow or
  // not be finite. `next_row` is only prefetched.
  bool (*add_row)(DType dtype, const void* row, const void* next_row, const Panel& panel,
                  const keys::RowKeys& row_keys, PanelSums& sums, RowSums& result);
  bool (*is_finite)(DType dtype, const void* row, size_t columns);
  // Adds the buckets to the sketch and clears them.
  void (*fold_buckets)(PanelSums& sums, double* sketch);
};

// Those that this processor can run, fastest first.
std::span<const RowKernels> supported_row_kernels();

// As the public function, with the given kernels. Null kernels leave only the scalar path.
Fingerprint fingerprint(const PlacedTensor& tensor, std::span<float> row_projections,
                        const RowKernels* kernels);

}  // namespace rankscope::kernels
