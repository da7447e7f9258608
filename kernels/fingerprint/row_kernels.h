// The fingerprint's vectorised inner loops. A panel is a run of whole blocks of consecutive global
// columns, and a tile is as many of its rows as are summed in floats.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/fingerprint/fingerprint.h"
#include "kernels/fingerprint/keys.h"

namespace rankscope::kernels {

// With the buckets, a panel's tables fit a 32 KiB cache.
inline constexpr size_t panel_columns = 1024;

// A tile's sums. They are folded into doubles before their rounding matters.
struct alignas(64) TileSums {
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
  double column_sums[panel_columns];
  uint64_t first_column;
  size_t columns;
};

struct TileRow {
  const void* values;  // need no alignment
  uint64_t key;
  // What `add_rows` finds. The hash has the row's factor in it.
  uint64_t hash;
  float projection;
  float profile_weight;
};

// Only fp32, bf16 and fp16 go into `add_rows` and `fits_floats`.
struct RowKernels {
  const char* name;
  // This many rows of one call join their columns' sums as one term.
  size_t group_rows;
  // Makes the columns' keys, and clears their sums.
  void (*fill_panel)(Panel& panel);
  // An integer that a float cannot hold exactly becomes NaN, which `fits_floats` then turns down.
  void (*integers_to_floats)(DType dtype, const void* row, size_t columns, float* out);
  // Reads each element once and checks nothing, so a row can spoil the sums.
  void (*add_rows)(DType dtype, std::span<TileRow> rows, const Panel& panel, TileSums& sums);
  // False if float sums of this row would overflow, underflow or not be finite.
  bool (*fits_floats)(DType dtype, const void* row, size_t columns);
  // The same question about a whole tile, afterwards.
  bool (*is_sound)(const TileSums& sums);
  // Adds the buckets to the sketch and the columns to the panel's, and clears both.
  void (*fold)(TileSums& sums, Panel& panel, double* sketch);
};

// Those that this processor can run, fastest first.
std::span<const RowKernels> supported_row_kernels();

// As the public function, with the given kernels. Null kernels leave only the scalar path.
Fingerprint fingerprint(const PlacedTensor& tensor, std::span<float> row_projections,
                        const RowKernels* kernels);

}  // namespace rankscope::kernels
