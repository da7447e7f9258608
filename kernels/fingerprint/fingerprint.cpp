#include "kernels/fingerprint/fingerprint.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "kernels/fingerprint/element.h"
#include "kernels/fingerprint/keys.h"
#include "kernels/fingerprint/row_kernels.h"
#include "kernels/fingerprint/traversal.h"

namespace rankscope::kernels {
namespace {

using keys::block_columns;

// A float bucket takes about 16 terms, and a float column sum up to 64, before it is folded into a
// double. That keeps the sketch's own rounding near 1e-7, below the noise between fp32 layouts.
constexpr size_t tile_blocks = 16 * keys::buckets;
constexpr size_t column_terms = 64;
constexpr size_t most_tile_rows = 2 * column_terms;

struct Row {
  const std::byte* data;
  int64_t local;
  uint64_t key;
  bool padding;
};

template <typename Word>
void gather(const std::byte* from, int64_t stride, size_t count, std::byte* to) {
  const auto step = stride * static_cast<int64_t>(sizeof(Word));
  for (size_t i = 0; i < count; ++i, from += step, to += sizeof(Word)) {
    std::memcpy(to, from, sizeof(Word));
  }
}

// Works down the rows for one run of columns at a time, so that the columns' keys are made once.
class Accumulator {
 public:
  Accumulator(const PlacedTensor& tensor, std::span<float> projections, const RowKernels* kernels)
      : data_(static_cast<const std::byte*>(tensor.data)),
        dtype_(tensor.dtype),
        element_bytes_(static_cast<int64_t>(size_of(tensor.dtype))),
        rows_(tensor, false),
        columns_(tensor, true),
        projections_(projections),
        kernels_(is_vectorised(tensor.dtype) ? kernels : nullptr) {}

  Fingerprint run(IndexRange rows) {
    wanted_rows_ = rows;
    if (!projections_.empty()) std::fill_n(projections_.begin() + rows.start, rows.length, 0.0F);
    columns_.for_each_joined_run([&](const Run& run) { add_columns(run); });
    return result_;
  }

 private:
  static bool is_vectorised(DType dtype) {
    return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 || is_integer(dtype);
  }

  template <typename Visit>
  void for_each_row(const Run& columns, const Visit& visit) const {
    rows_.for_each_run([&](const Run& run) {
      const int64_t step = run.stride * element_bytes_;
      const int64_t first = wanted_rows_.start - run.local;
      const int64_t end = std::min(first + wanted_rows_.length, run.length);
      for (int64_t i = std::max<int64_t>(first, 0); i < end; ++i) {
        const std::byte* data = data_ + (run.offset + columns.offset) * element_bytes_ + i * step;
        visit(Row{data, run.local + i, run.global + i * run.global_step,
                  run.padding || columns.padding});
      }
    });
  }

  // Whole blocks are vectorised. A shard's ragged edges, and narrow tensors, are not.
  void add_columns(const Run& run) {
    constexpr auto block = static_cast<int64_t>(block_columns);
    const auto misalignment = static_cast<int64_t>(-run.global % block_columns);
    const int64_t head = kernels_ == nullptr ? run.length : std::min(misalignment, run.length);
    const int64_t tail = head + (run.length - head) / block * block;
    add_scalar_columns(part_of(run, 0, head));
    for (int64_t at = head; at < tail; at += panel_columns) {
      add_panel(part_of(run, at, std::min<int64_t>(panel_columns, tail - at)));
    }
    add_scalar_columns(part_of(run, tail, run.length - tail));
  }

  void add_scalar_columns(const Run& columns) {
    if (columns.length == 0) return;
    for_each_row(columns, [&](const Row& row) {
      if (row.padding) {
        add_scalar_padding(row, columns);
      } else {
        add_scalar_row(row, columns);
      }
    });
  }

  void add_panel(const Run& columns) {
    panel_.first_column = columns.global;
    panel_.columns = static_cast<size_t>(columns.length);
    kernels_->fill_panel(panel_);
    clear_sums();
    const size_t group = is_dense(columns) ? kernels_->group_rows : 1;
    const size_t tile_rows =
        std::min({most_tile_rows, column_terms * group,
                  tile_blocks * block_columns / panel_.columns / group * group});
    size_t count = 0;
    for_each_row(columns, [&](const Row& row) {
      if (!row.padding) {
        tile_[count++] = row;
        if (count == tile_rows) add_tile({tile_, std::exchange(count, 0)}, columns);
      } else if (fits_floats(row, columns)) {
        result_.padding_count += panel_.columns;
      } else {
        add_scalar_padding(row, columns);
      }
    });
    add_tile({tile_, count}, columns);
    // Padding has no global index, and so no band.
    if (!columns.padding) fold_columns();
  }

  // Rows that floats cannot sum are rare, so they are looked for only once they have spoilt a tile.
  void add_tile(std::span<Row> rows, const Run& columns) {
    if (rows.empty()) return;
    sum_in_floats(rows, columns);
    if (!kernels_->is_sound(sums_)) {
      size_t kept = 0;
      for (const Row& row : rows) {
        if (fits_floats(row, columns)) {
          rows[kept++] = row;
        } else {
          add_scalar_row(row, columns);
        }
      }
      rows = rows.first(kept);
      clear_sums();
      sum_in_floats(rows, columns);
    }
    for (size_t i = 0; i < rows.size(); ++i) {
      const TileRow& found = found_[i];
      finish_row(rows[i], columns, found.projection, found.profile_weight, found.hash);
    }
    kernels_->fold(sums_, panel_, result_.sketch.data());
    fold_statistics();
  }

  void sum_in_floats(std::span<const Row> rows, const Run& columns) {
    // A row that has to be copied first is read alone.
    const bool in_place = is_dense(columns);
    for (size_t i = 0; i < rows.size(); ++i) {
      found_[i].values = in_place ? rows[i].data : as_dense_floats(rows[i], columns);
      found_[i].key = rows[i].key;
      if (!in_place) kernels_->add_rows(dense_dtype(), {&found_[i], 1}, panel_, sums_);
    }
    if (in_place) kernels_->add_rows(dtype_, {found_, rows.size()}, panel_, sums_);
  }

  bool fits_floats(const Row& row, const Run& columns) {
    return kernels_->fits_floats(dense_dtype(), as_dense_floats(row, columns), panel_.columns);
  }

  [[nodiscard]] bool is_dense(const Run& columns) const {
    return columns.stride == 1 && !is_integer(dtype_);
  }

  [[nodiscard]] DType dense_dtype() const { return is_integer(dtype_) ? DType::f32 : dtype_; }

  const void* as_dense_floats(const Row& row, const Run& columns) {
    const void* values = row.data;
    if (columns.stride != 1) {
      const auto copy = element_bytes_ == 1   ? gather<uint8_t>
                        : element_bytes_ == 2 ? gather<uint16_t>
                        : element_bytes_ == 4 ? gather<uint32_t>
                                              : gather<uint64_t>;
      copy(row.data, columns.stride, panel_.columns, gathered_);
      values = gathered_;
    }
    if (!is_integer(dtype_)) return values;
    kernels_->integers_to_floats(dtype_, values, panel_.columns, converted_);
    return converted_;
  }

  void clear_sums() {
    std::memset(sums_.buckets, 0, sizeof sums_.buckets);
    std::fill_n(sums_.columns, panel_.columns, 0.0F);
    clear_statistics();
  }

  void clear_statistics() {
    std::ranges::fill(sums_.min, std::numeric_limits<float>::infinity());
    std::ranges::fill(sums_.max, -std::numeric_limits<float>::infinity());
    std::ranges::fill(sums_.sum, 0.0F);
    std::ranges::fill(sums_.sum_of_squares, 0.0F);
    std::ranges::fill(sums_.zeros, 0U);
  }

  void fold_statistics() {
    for (size_t lane = 0; lane < block_columns; ++lane) {
      result_.min = std::min<double>(result_.min, sums_.min[lane]);
      result_.max = std::max<double>(result_.max, sums_.max[lane]);
      result_.sum += sums_.sum[lane];
      result_.sum_of_squares += sums_.sum_of_squares[lane];
      result_.zero_count += sums_.zeros[lane];
    }
    clear_statistics();
  }

  void fold_columns() {
    for (size_t c = 0; c < panel_.columns;) {
      const size_t band = columns_.column_band(panel_.first_column + c);
      const size_t end =
          std::min<uint64_t>(columns_.column_band_end(band) - panel_.first_column, panel_.columns);
      result_.column_profile[band] += std::reduce(panel_.column_sums + c, panel_.column_sums + end);
      c = end;
    }
  }

  [[nodiscard]] Element element_at(const Row& row, const Run& columns, int64_t i) const {
    return load_element(dtype_, row.data + i * columns.stride * element_bytes_);
  }

  // The definition of the fingerprint, in doubles. It takes whatever the vector path turns down.
  void add_scalar_row(const Row& row, const Run& columns) {
    const keys::RowKeys row_keys = keys::row_keys(row.key);
    double projection = 0;
    uint64_t hash = 0;
    for (int64_t i = 0; i < columns.length; ++i) {
      const uint64_t column = columns.global + i;
      const auto [value, word] = element_at(row, columns, i);
      hash += word * keys::column_hash_factor(column);
      if (!std::isfinite(value)) {
        ++(std::isnan(value) ? result_.nan_count
           : value > 0       ? result_.positive_inf_count
                             : result_.negative_inf_count);
        result_.first_non_finite = std::min(result_.first_non_finite, {row.key, column});
        continue;
      }
      result_.min = std::min(result_.min, value);
      result_.max = std::max(result_.max, value);
      result_.sum += value;
      result_.sum_of_squares += value * value;
      result_.zero_count += value == 0 ? 1 : 0;
      const double keyed = value * keys::column_weight(column);
      const uint32_t block_hash = keys::block_hash(row_keys, column / block_columns);
      const double term = keyed * keys::weight(block_hash);
      projection += keyed;
      result_.sketch[keys::sketch_lane(block_hash % keys::buckets, column)] += term;
      result_.column_profile[columns_.column_band(column)] += term;
    }
    finish_row(row, columns, projection, row_keys.profile_weight, hash * row_keys.hash_factor);
  }

  void add_scalar_padding(const Row& row, const Run& columns) {
    result_.padding_count += columns.length;
    for (int64_t i = 0; i < columns.length; ++i) {
      if (std::isfinite(element_at(row, columns, i).value)) continue;
      ++result_.padding_non_finite_count;
      const Coordinate at{static_cast<uint64_t>(row.local),
                          static_cast<uint64_t>(columns.local + i)};
      result_.first_padding_non_finite = std::min(result_.first_padding_non_finite, at);
    }
  }

  void finish_row(const Row& row, const Run& columns, double projection, float profile_weight,
                  uint64_t hash) {
    result_.count += columns.length;
    result_.hash += hash;
    result_.row_profile[rows_.row_band(row.key)] += projection * profile_weight;
    if (!projections_.empty()) projections_[row.local] += static_cast<float>(projection);
  }

  // Left uninitialised until a panel needs them: clearing them would dominate a small tensor.
  TileSums sums_;
  Panel panel_;
  Row tile_[most_tile_rows];
  TileRow found_[most_tile_rows];
  alignas(64) std::byte gathered_[panel_columns * sizeof(int64_t)];
  alignas(64) float converted_[panel_columns];

  const std::byte* data_;
  DType dtype_;
  int64_t element_bytes_;
  Dimension rows_;
  Dimension columns_;
  IndexRange wanted_rows_;
  std::span<float> projections_;
  const RowKernels* kernels_;
  Fingerprint result_;
};

const RowKernels* fastest_kernels() {
  const auto supported = supported_row_kernels();
  return supported.empty() ? nullptr : supported.data();
}

template <size_t size>
void add_to(std::array<double, size>& sums, const std::array<double, size>& terms) {
  for (size_t i = 0; i < size; ++i) sums[i] += terms[i];
}

}  // namespace

Fingerprint fingerprint(const PlacedTensor& tensor, std::span<float> row_projections,
                        const RowKernels* kernels) {
  return Accumulator(tensor, row_projections, kernels).run({0, count_rows(tensor)});
}

Fingerprint fingerprint(const PlacedTensor& tensor, std::span<float> row_projections) {
  return fingerprint(tensor, row_projections, fastest_kernels());
}

Fingerprint fingerprint_rows(const PlacedTensor& tensor, IndexRange rows,
                             std::span<float> row_projections) {
  return Accumulator(tensor, row_projections, fastest_kernels()).run(rows);
}

void add_rows(Fingerprint& total, const Fingerprint& part) {
  total.count += part.count;
  total.min = std::min(total.min, part.min);
  total.max = std::max(total.max, part.max);
  total.sum += part.sum;
  total.sum_of_squares += part.sum_of_squares;
  total.nan_count += part.nan_count;
  total.positive_inf_count += part.positive_inf_count;
  total.negative_inf_count += part.negative_inf_count;
  total.zero_count += part.zero_count;
  total.first_non_finite = std::min(total.first_non_finite, part.first_non_finite);
  total.padding_count += part.padding_count;
  total.padding_non_finite_count += part.padding_non_finite_count;
  total.first_padding_non_finite =
      std::min(total.first_padding_non_finite, part.first_padding_non_finite);
  total.hash += part.hash;
  add_to(total.sketch, part.sketch);
  add_to(total.row_profile, part.row_profile);
  add_to(total.column_profile, part.column_profile);
}

}  // namespace rankscope::kernels
