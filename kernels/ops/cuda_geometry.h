// The shapes of the CUDA kernels' launches. The back end launches with them, and a CPU run with
// --target validates them. Only RoPE takes grid.y from the data; the others number their blocks
// along x, which has room.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "kernels/core/arithmetic.h"
#include "kernels/core/launch.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/rope.h"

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
inline LaunchPlan rows(std::string_view kernel, int64_t rows, int64_t columns,
                       int thread_chunks = 1) {
  const int64_t threads = round_up(ceil_div(columns, int64_t{chunk} * thread_chunks), warp);
  return {kernel, {rows, 1, 1}, {std::clamp<int64_t>(threads, warp, 512), 1, 1}, reduction_bytes};
}

// The loads that a thread needs under way at once, to keep the memory busy.
inline constexpr int batch = 4;

// A block for each stretch of each row.
inline constexpr int64_t stretch_columns = int64_t{2} * 256 * batch * chunk;
inline LaunchPlan stretches(std::string_view kernel, const Tensor& x) {
  const int64_t count = x.contiguous() ? 1 : x.rows();
  const int64_t columns = x.contiguous() ? x.size() : x.columns();
  return rows(kernel, count * ceil_div(columns, stretch_columns),
              std::min(columns, stretch_columns), 2 * batch);
}

// Few blocks, which take rows in turns. Each sums the weight's gradient over its rows.
inline constexpr int norm_chunks = 2;
inline LaunchPlan norm_backward(std::string_view kernel, int64_t count, int64_t columns) {
  LaunchPlan plan = rows(kernel, count, columns, norm_chunks);
  plan.grid[0] = std::min(count, 65536 / plan.block[0]);
  return plan;
}

// A warp for each row, with `shared_floats` of its own.
inline LaunchPlan narrow_rows(std::string_view kernel, int64_t rows, int64_t shared_floats) {
  return {kernel, {ceil_div(rows, 4), 1, 1}, {warp, 4, 1}, 4 * shared_floats * float_bytes};
}

// A block for each band of columns of each slab of rows. If there are several slabs, their sums are
// summed in turn. The fixed order makes the result repeatable.
inline constexpr int band_rows = 16;
inline constexpr int slab_rows = 256;
inline int64_t slabs(int64_t rows) { return std::max<int64_t>(ceil_div(rows, slab_rows), 1); }
inline LaunchPlan column_sums(int64_t rows, int64_t columns) {
  return {"column_sums",
          {slabs(rows) * ceil_div(columns, warp), 1, 1},
          {warp, band_rows, 1},
          warp * band_rows * float_bytes};
}

// A block for each band of columns of each class of ids.
inline constexpr int id_classes = 256;
inline LaunchPlan embedding_backward(std::string_view kernel, int64_t columns) {
  const int64_t threads = std::min<int64_t>(round_up(ceil_div(columns, chunk), warp), 128);
  return {kernel, {id_classes * ceil_div(columns, int64_t{128} * chunk), 1, 1}, {threads, 1, 1}};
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

// Flash attention finds the output, the queries' gradient, and the keys' and values'.
enum class FlashPass : uint8_t { output, queries, keys };

// For tensor cores. A block owns rows of queries, or in the last pass of keys.
struct FlashTile {
  int warps = 4;
  int strips = 1;     // of 16 rows, for each warp
  int step = 0;       // rows of the other side at a time
  bool held = false;  // whether the block's own rows stay in registers
  int parts = 1;      // blocks that share the columns of a result
  int64_t shared_bytes = 0;

  [[nodiscard]] constexpr int rows() const { return warps * strips * 16; }
};

// As much as registers can hold. Two strips halve the reads of shared memory, which set the pace.
// Up to a head size of 256, an H100 has room for two blocks, and every GPU from sm_80 on for one.
constexpr FlashTile flash_tile(int64_t head_size, FlashPass pass) {
  constexpr FlashTile by_size_and_pass[3][3] = {
      {{4, 2, 64, true}, {4, 2, 32, true}, {4, 1, 64, true}},
      {{4, 2, 64}, {4, 2, 32}, {4, 1, 64}},
      {{4, 1, 32}, {4, 1, 16}, {4, 1, 16, false, 2}}};
  const int64_t width = head_size <= 64 ? 64 : round_up(head_size, 128);
  FlashTile tile = by_size_and_pass[std::min<int64_t>(width / 128, 2)][static_cast<int>(pass)];
  // One or two tiles of its own, and two stages of two tiles of the other side, with their lse and
  // delta if they are queries.
  tile.shared_bytes =
      ((pass == FlashPass::output ? 1 : 2) * tile.rows() + 4 * tile.step) * width * 2 +
      (pass == FlashPass::keys ? 4 * float_bytes * tile.step : 0);
  return tile;
}

// A block for each part of each tile of a head.
inline LaunchPlan flash(std::string_view kernel, int64_t blocks, const FlashTile& tile) {
  return {kernel, {blocks, 1, 1}, {int64_t{tile.warps} * warp, 1, 1}, tile.shared_bytes};
}

// Attention without tensor cores: a warp for each row and head, with two weights for each lane.
// After tensor cores little is left, so a warp looks through 32 of them.
inline LaunchPlan attention_rows(std::string_view kernel, int64_t rows, int64_t heads,
                                 bool after_tiles) {
  return narrow_rows(kernel, ceil_div(rows * heads, after_tiles ? warp : 1), 2 * warp);
}

// A few lanes for each head of each row.
inline constexpr int head_lanes = 16;
inline LaunchPlan heads(std::string_view kernel, int64_t count) {
  return {kernel, {ceil_div(count * head_lanes, 256), 1, 1}, {256, 1, 1}};
}

}  // namespace rankscope::kernels::geometry
