// The shapes of the CUDA kernels' launches. The back end launches with them, and a CPU run with
// --target validates them. Only RoPE takes grid.y from the data; the others number their blocks
// along x, which has room.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "kernels/arithmetic.h"
#include "kernels/attention.h"
#include "kernels/launch.h"
#include "kernels/rope.h"

namespace rankscope::kernels::geometry {

inline constexpr int warp = 32;
// What a thread moves at once: 16 bytes of a 16-bit type.
inline constexpr int chunk = 8;
inline constexpr int64_t float_bytes = sizeof(float);
// Room for one double from each warp of the largest block.
inline constexpr int64_t reduction_bytes = warp * sizeof(double);

// A thread for each chunk of each row.
inline LaunchPlan elementwise(std::string_view kernel, const Tensor& tensor) {
  return {kernel,
          {ceil_div(tensor.rows() * ceil_div(tensor.columns(), chunk), 256), 1, 1},
          {256, 1, 1}};
}

// A block for each row, reducing across its warps.
inline LaunchPlan rows(std::string_view kernel, int64_t rows, int64_t columns) {
  const int64_t threads = std::clamp<int64_t>(round_up(ceil_div(columns, chunk), warp), warp, 512);
  return {kernel, {rows, 1, 1}, {threads, 1, 1}, reduction_bytes};
}

// A warp for each row, with `shared_floats` of its own.
inline LaunchPlan narrow_rows(std::string_view kernel, int64_t rows, int64_t shared_floats) {
  return {kernel, {ceil_div(rows, 4), 1, 1}, {warp, 4, 1}, 4 * shared_floats * float_bytes};
}

// A block for each band of columns, walking the rows in order, which makes the sums repeatable.
inline constexpr int band_rows = 16;
inline LaunchPlan column_bands(std::string_view kernel, int64_t columns) {
  return {kernel,
          {ceil_div(columns, warp), 1, 1},
          {warp, band_rows, 1},
          warp * band_rows * float_bytes};
}

// One block that strides over all the elements.
inline LaunchPlan single_block(std::string_view kernel) {
  return {kernel, {1, 1, 1}, {512, 1, 1}, reduction_bytes};
}

// TransformerEngine 2.8's geometry for packed input.
inline LaunchPlan rope(std::string_view kernel, const Tensor& x, const Tensor& table,
                       const RopeLayout& layout) {
  return {.kernel = kernel,
          .grid = {table.rows(), std::ssize(layout.cu_seqlens_padded) - 1, 1},
          .block = {warp, x.columns() / layout.head_size < 16 ? 4 : 8, 1},
          .shared_bytes = 8 * table.columns()};
}

struct FlashTile {
  int64_t rows = 0;    // of queries, and of keys
  int64_t stride = 0;  // in elements
  int64_t shared_bytes = 0;
};

// For tensor cores: the largest tile that fits the target's shared memory, or else the smallest.
inline FlashTile flash_tile(int64_t head_size, const Target& target, bool backward) {
  // Tiles of q, k and v, and backward of grad_out too. The extra 16 bytes avoid bank conflicts.
  const int64_t stride = round_up(head_size, 16) + chunk;
  const int64_t bytes_per_row = (backward ? 4 : 3) * stride * 2;
  const int64_t rows = 64 * bytes_per_row <= target.max_shared_bytes ? 64 : 32;
  return {rows, stride, rows * bytes_per_row};
}

// A block for each tile of a head, and a warp for each 16 rows of it.
inline LaunchPlan flash(std::string_view kernel, int64_t tiles, const FlashTile& tile) {
  return {kernel, {tiles, 1, 1}, {warp, tile.rows / 16, 1}, tile.shared_bytes};
}

// Attention without tensor cores: a warp for each row and head, with two weights for each lane.
inline LaunchPlan attention_rows(std::string_view kernel, int64_t rows, int64_t heads) {
  return narrow_rows(kernel, rows * heads, 2 * warp);
}

}  // namespace rankscope::kernels::geometry
