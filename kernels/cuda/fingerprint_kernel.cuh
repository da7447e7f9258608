#pragma once

#include <cmath>

#include "kernels/cuda/reduce.cuh"
#include "kernels/fingerprint/element.h"
#include "kernels/fingerprint/keys.h"
#include "kernels/fingerprint/traversal.h"

namespace rankscope::kernels::cuda {

// What adds up over a block without atomic operations.
struct Tally {
  double min = INFINITY, max = -INFINITY, sum = 0, sum_of_squares = 0;
  uint64_t count = 0, nans = 0, positive_infs = 0, negative_infs = 0, zeros = 0;
  uint64_t padding = 0, padding_non_finite = 0, hash = 0;
  Coordinate first_non_finite, first_padding_non_finite;

  static constexpr void keep_first(Coordinate& own, const Coordinate& other) {
    if (other.row < own.row || (other.row == own.row && other.column < own.column)) own = other;
  }

  constexpr void add(const Tally& other) {
    min = other.min < min ? other.min : min;
    max = other.max > max ? other.max : max;
    sum += other.sum;
    sum_of_squares += other.sum_of_squares;
    count += other.count;
    nans += other.nans;
    positive_infs += other.positive_infs;
    negative_infs += other.negative_infs;
    zeros += other.zeros;
    padding += other.padding;
    padding_non_finite += other.padding_non_finite;
    hash += other.hash;
    keep_first(first_non_finite, other.first_non_finite);
    keep_first(first_padding_non_finite, other.first_padding_non_finite);
  }
};

struct KeyedSums {
  double sketch[sketch_width];
  double row_profile[row_bands];
  double column_profile[column_bands];
};

// A warp takes a band of rows of one panel. A lane has every 32nd column of the panel, so each half
// of the warp holds one of the sketch's blocks.
struct FingerprintKernel {
  static constexpr int threads = 128;
  static constexpr int lane_columns = 8;
  // Counted from the start of the block that holds the panel's first column.
  static constexpr int panel_columns = lane_columns * warp;
  static constexpr int band_rows = 32;
  static constexpr int groups = sketch_width / keys::block_columns;
  static constexpr size_t shared_bytes = threads * groups * sizeof(double);
  static_assert(sizeof(Tally) * threads <= shared_bytes);

  const std::byte* data;
  DType dtype;
  int element_bytes;
  Dimension rows, columns;
  const Run* row_runs;
  const Run* panels;
  int64_t row_run_count, panel_count, row_count;
  KeyedSums* sums;
  Tally* tallies;       // one for each block
  double* projections;  // optional

  __device__ Element read(int64_t offset) const {
    float value = 0;
    if (dtype == DType::f32) {
      value = reinterpret_cast<const float*>(data)[offset];
    } else if (dtype == DType::bf16) {
      value = __uint_as_float(uint32_t{reinterpret_cast<const uint16_t*>(data)[offset]} << 16);
    } else if (dtype == DType::f16) {
      value = __half2float(__ushort_as_half(reinterpret_cast<const uint16_t*>(data)[offset]));
    } else {
      return read_other(dtype, data + offset * element_bytes);
    }
    return {value, isnan(value) ? nan_word : __float_as_uint(value)};
  }

  __device__ __noinline__ static Element read_other(DType type, const std::byte* at) {
    return load_element(type, at);
  }

  // The last run that starts at or before a local row.
  __device__ Run run_of(int64_t row) const {
    int64_t low = 0;
    for (int64_t high = row_run_count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (row_runs[middle].local <= row ? low : high) = middle;
    }
    return row_runs[low];
  }

  // Returns the value, or 0 if it is not finite.
  __device__ static double count(Tally& tally, double value, Coordinate at) {
    ++tally.count;
    if (!isfinite(value)) {
      tally.nans += isnan(value) ? 1 : 0;
      tally.positive_infs += value > 0 ? 1 : 0;
      tally.negative_infs += value < 0 ? 1 : 0;
      Tally::keep_first(tally.first_non_finite, at);
      return 0;
    }
    tally.min = fmin(tally.min, value);
    tally.max = fmax(tally.max, value);
    tally.sum += value;
    tally.sum_of_squares += value * value;
    tally.zeros += value == 0 ? 1 : 0;
    return value;
  }

  __device__ void add_band(const Run& panel, int64_t first_row, Tally& tally,
                           double* sketch) const {
    const int skipped = static_cast<int>(panel.global % keys::block_columns);
    const auto index_of = [&](int j) { return j * warp + lane() - skipped; };
    double column_sums[lane_columns] = {};
    for (int64_t row = first_row; row < first_row + band_rows && row < row_count; ++row) {
      const Run run = run_of(row);
      const uint64_t key = run.global + (row - run.local) * run.global_step;
      const int64_t offset = run.offset + (row - run.local) * run.stride + panel.offset;
      if (run.padding || panel.padding) {
        for (int64_t i = lane(); i < panel.length; i += warp) {
          ++tally.padding;
          if (isfinite(read(offset + i * panel.stride).value)) continue;
          ++tally.padding_non_finite;
          Tally::keep_first(tally.first_padding_non_finite,
                            {static_cast<uint64_t>(row), static_cast<uint64_t>(panel.local + i)});
        }
        continue;
      }
      const keys::RowKeys row_keys = keys::row_keys(key);
      double projection = 0;
      uint64_t hash = 0;
#pragma unroll
      for (int j = 0; j < lane_columns; ++j) {
        if (j * warp >= skipped + panel.length) break;
        const uint64_t column = panel.global + index_of(j);
        double keyed = 0;
        if (in_range(index_of(j), panel.length)) {
          const Element element = read(offset + index_of(j) * panel.stride);
          hash += element.word * keys::column_hash_factor(column);
          keyed = count(tally, element.value, {key, column}) * keys::column_weight(column);
        }
        const uint32_t block = keys::block_hash(row_keys, column / keys::block_columns);
        const double term = keyed * keys::weight(block);
        projection += keyed;
        column_sums[j] += term;
        // Each lane fetches the term that the rotation sends to it, so no two write one sum.
        const int source = (lane() & 16) | static_cast<int>((lane() - block) & 15);
        sketch[(block >> 4 & 15) * threads] += __shfl_sync(all_lanes, term, source);
      }
      tally.hash += hash * row_keys.hash_factor;
      projection = warp_reduce(projection, Sum());
      if (lane() > 0) continue;
      atomicAdd(&sums->row_profile[rows.row_band(key)], projection * row_keys.profile_weight);
      if (projections != nullptr) atomicAdd(&projections[row], projection);
    }
#pragma unroll
    for (int j = 0; j < lane_columns; ++j) {
      if (column_sums[j] == 0) continue;
      atomicAdd(&sums->column_profile[columns.column_band(panel.global + index_of(j))],
                column_sums[j]);
    }
  }

  __device__ void operator()() const {
    auto* sketches = dynamic_shared<double>();
    for (int group = 0; group < groups; ++group) sketches[group * threads + threadIdx.x] = 0;
    Tally tally;
    const int64_t items = ceil_div(row_count, band_rows) * panel_count;
    for (int64_t item = (int64_t{blockIdx.x} * threads + threadIdx.x) / warp; item < items;
         item += int64_t{gridDim.x} * threads / warp) {
      add_band(panels[item % panel_count], item / panel_count * band_rows, tally,
               sketches + threadIdx.x);
    }
    __syncthreads();
    for (int at = threadIdx.x; at < static_cast<int>(sketch_width); at += threads) {
      double sum = 0;
      for (int thread = at % 16; thread < threads; thread += 16)
        sum += sketches[at / 16 * threads + thread];
      if (sum != 0) atomicAdd(&sums->sketch[at], sum);
    }
    __syncthreads();
    auto* all = dynamic_shared<Tally>();
    all[threadIdx.x] = tally;
    for (unsigned half = threads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) all[threadIdx.x].add(all[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) tallies[blockIdx.x] = all[0];
  }
};

// Copies strided elements into row-major order.
struct GatherKernel {
  const std::byte* from;
  std::byte* to;
  int64_t sizes[max_axes], strides[max_axes];
  int64_t count;
  int element_bytes;

  __device__ void operator()() const {
    const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    if (index >= count) return;
    int64_t offset = 0;
    int64_t rest = index;
#pragma unroll
    for (int axis = max_axes - 1; axis >= 0; --axis) {
      if (sizes[axis] <= 1) continue;
      offset += rest % sizes[axis] * strides[axis];
      rest /= sizes[axis];
    }
    for (int i = 0; i < element_bytes; ++i)
      to[index * element_bytes + i] = from[offset * element_bytes + i];
  }
};

}  // namespace rankscope::kernels::cuda
