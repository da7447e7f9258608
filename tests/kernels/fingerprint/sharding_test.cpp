// Seeded properties: pieces add up to the whole, and differences show at their true size.
#include <gtest/gtest.h>

#include <algorithm>
#include <cfloat>
#include <numeric>

#include "tests/kernels/fingerprint/matrix.h"

namespace rankscope::kernels {
namespace {

int64_t between(int64_t low, int64_t high, std::mt19937_64& engine) {
  return std::uniform_int_distribution<int64_t>(low, high)(engine);
}

// Cuts 0..size-1 at random places, and deals the parts out to `owners` lists in random order.
std::vector<std::vector<int64_t>> deal(int64_t size, int64_t owners, std::mt19937_64& engine) {
  std::vector<IndexRange> parts;
  const int64_t longest = between(1, size, engine);
  for (int64_t at = 0; at < size; at += parts.back().length) {
    parts.push_back({at, std::min(size - at, between(1, longest, engine))});
  }
  std::ranges::shuffle(parts, engine);
  std::vector<std::vector<int64_t>> hands(owners);
  for (const IndexRange& part : parts) {
    auto& hand = hands[between(0, owners - 1, engine)];
    for (int64_t i = 0; i < part.length; ++i) hand.push_back(part.start + i);
    if (between(0, 3, engine) == 0) hand.insert(hand.end(), between(1, 20, engine), -1);
  }
  return hands;
}

std::vector<IndexRange> as_ranges(const std::vector<int64_t>& indices) {
  std::vector<IndexRange> ranges;
  for (const int64_t index : indices) {
    const bool extends =
        !ranges.empty() &&
        (ranges.back().start < 0 ? index < 0 : index == ranges.back().start + ranges.back().length);
    if (extends) {
      ++ranges.back().length;
    } else {
      ranges.push_back({index, 1});
    }
  }
  return ranges;
}

void add(Fingerprint& total, const Fingerprint& piece) {
  total.count += piece.count;
  total.sum += piece.sum;
  total.sum_of_squares += piece.sum_of_squares;
  total.hash += piece.hash;
  total.min = std::min(total.min, piece.min);
  total.max = std::max(total.max, piece.max);
  const auto add_all = [](auto& to, const auto& from) {
    std::ranges::transform(to, from, to.begin(), std::plus());
  };
  add_all(total.sketch, piece.sketch);
  add_all(total.row_profile, piece.row_profile);
  add_all(total.column_profile, piece.column_profile);
}

// Rows are tokens of samples with `positions` each, or plain rows if that is 0.
struct Whole {
  Matrix matrix;
  int64_t positions;

  // Adds the fingerprint and row projections of the given rows and columns. Padding holds NaN.
  void add_shard(const std::vector<int64_t>& rows, const std::vector<int64_t>& columns,
                 bool as_index_lists, Fingerprint& total, std::vector<float>& projections) {
    std::vector<float> values;
    std::vector<int64_t> keys;
    for (const int64_t row : rows) {
      const bool plain = row < 0 || positions == 0;
      keys.push_back(plain ? row : (row / positions << token_position_bits) + row % positions);
      for (const int64_t column : columns) {
        values.push_back(row < 0 || column < 0 ? NAN : matrix.at(row, column));
      }
    }
    const auto row_ranges = as_ranges(keys);
    const auto column_ranges = as_ranges(columns);
    PlacedAxis axes[] = {{positions == 0 ? AxisRole::row : AxisRole::token, std::ssize(rows),
                          std::ssize(columns), positions == 0 ? matrix.rows : positions},
                         {AxisRole::column, std::ssize(columns), 1, matrix.columns}};
    if (as_index_lists) {
      axes[0].indices = keys;
      axes[1].indices = columns;
    } else {
      axes[0].ranges = row_ranges;
      axes[1].ranges = column_ranges;
    }
    const PlacedTensor shard{values.data(), DType::f32, axes};
    ASSERT_EQ(find_placement_error(shard), nullptr);
    std::vector<float> local(rows.size());
    add(total, fingerprint(shard, local));
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] >= 0) projections[rows[i]] += local[i];
    }
  }

  Fingerprint print_in_shards(int64_t row_owners, int64_t column_owners, std::mt19937_64& engine,
                              std::vector<float>& projections) {
    Fingerprint total;
    for (const auto& rows : deal(matrix.rows, row_owners, engine)) {
      for (const auto& columns : deal(matrix.columns, column_owners, engine)) {
        add_shard(rows, columns, between(0, 1, engine) == 0, total, projections);
      }
    }
    return total;
  }

  Fingerprint print(std::vector<float>& projections) {
    std::vector<int64_t> rows(matrix.rows);
    std::vector<int64_t> columns(matrix.columns);
    std::iota(rows.begin(), rows.end(), 0);
    std::iota(columns.begin(), columns.end(), 0);
    Fingerprint total;
    add_shard(rows, columns, false, total, projections);
    return total;
  }
};

Whole random_whole(std::mt19937_64& engine) {
  const int64_t columns = between(1, between(0, 4, engine) == 0 ? 3000 : 200, engine);
  return {Matrix::random(between(1, 150, engine), columns, engine),
          between(0, 1, engine) * between(1, 60, engine)};
}

// `norm` is that of all the terms: rounding follows them, even where they cancel.
void expect_equal_within_rounding(const Fingerprint& whole, const Fingerprint& total, double norm) {
  const double rounding = 4 * FLT_EPSILON * norm;
  EXPECT_LE(distance(whole.sketch, total.sketch), rounding);
  EXPECT_LE(distance(whole.row_profile, total.row_profile), rounding);
  EXPECT_LE(distance(whole.column_profile, total.column_profile), rounding);
  EXPECT_NEAR(whole.sum, total.sum, 2 * rounding);
}

TEST(Sharding, RandomShardsAddUpToTheWhole) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 engine(seed);
    Whole whole = random_whole(engine);
    std::vector<float> whole_rows(whole.matrix.rows);
    std::vector<float> total_rows(whole.matrix.rows);
    const Fingerprint expected = whole.print(whole_rows);
    const int64_t row_owners = between(1, 4, engine);
    const Fingerprint total =
        whole.print_in_shards(row_owners, between(1, 4, engine), engine, total_rows);
    const double norm = std::sqrt(expected.sum_of_squares);
    expect_equal_within_rounding(expected, total, norm);
    EXPECT_NEAR(total.sum_of_squares / expected.sum_of_squares, 1, 4 * FLT_EPSILON);
    EXPECT_EQ(total.count, expected.count);
    EXPECT_EQ(total.hash, expected.hash);
    EXPECT_EQ(total.min, expected.min);
    EXPECT_EQ(total.max, expected.max);
    // A shard of scattered columns adds to each projection once a run, so up to once a column.
    EXPECT_LE(distance(whole_rows, total_rows),
              FLT_EPSILON * norm * (4 + std::sqrt(whole.matrix.columns)));
  }
}

TEST(Sharding, ShardedPartialSumsAddUpToTheWhole) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 engine(seed);
    Whole sum = random_whole(engine);
    std::ranges::fill(sum.matrix.values, 0.0F);
    std::vector<float> rows(sum.matrix.rows);
    Fingerprint total;
    for (int64_t terms = between(2, 5, engine); terms > 0; --terms) {
      Whole term{Matrix::random(sum.matrix.rows, sum.matrix.columns, engine), sum.positions};
      std::ranges::transform(sum.matrix.values, term.matrix.values, sum.matrix.values.begin(),
                             std::plus());
      add(total, term.print_in_shards(2, 2, engine, rows));
    }
    expect_equal_within_rounding(sum.print(rows), total, std::sqrt(total.sum_of_squares));
  }
}

TEST(Sharding, SwappedRowsAlwaysShow) {
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 engine(seed);
    const int64_t widths[] = {1, 2, 7, 16, 17, 64, 200, 512};
    Whole whole{Matrix::random(between(2, 64, engine), widths[seed % 8], engine),
                between(0, 1, engine) * between(1, 30, engine)};
    std::vector<float> rows(whole.matrix.rows);
    const Matrix before = whole.matrix;
    const Fingerprint original = whole.print(rows);
    const int64_t a = between(0, whole.matrix.rows - 2, engine);
    const int64_t b = between(a + 1, whole.matrix.rows - 1, engine);
    for (int64_t c = 0; c < whole.matrix.columns; ++c) {
      std::swap(whole.matrix.at(a, c), whole.matrix.at(b, c));
    }
    const Fingerprint swapped = whole.print_in_shards(2, 2, engine, rows);
    EXPECT_NE(swapped.hash, original.hash);
    const double shown = distance(swapped.sketch, original.sketch);
    const double truth = distance(before.values, whole.matrix.values);
    // Two rows of one block can share a bucket, and then only their weights tell them apart.
    EXPECT_GT(shown, 10 * FLT_EPSILON * std::sqrt(original.sum_of_squares));
    if (whole.matrix.columns >= 64) {
      EXPECT_NEAR(shown / truth, 1, 0.4);
    }
  }
}

TEST(Sharding, TheSketchMeasuresAnErrorOfAnyShape) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 engine(seed);
    const auto estimate_over_truth = [](const Matrix& error) {
      const Fingerprint print = error.print();
      return distance(print.sketch, Fingerprint().sketch) / std::sqrt(print.sum_of_squares);
    };
    Matrix dense = Matrix::random(128, 256, engine);
    Matrix rank_one = dense;
    Matrix column{128, 256, std::vector<float>(dense.values.size())};
    for (int64_t r = 0; r < dense.rows; ++r) {
      for (int64_t c = 0; c < dense.columns; ++c)
        rank_one.at(r, c) = dense.at(r, 0) * dense.at(0, c);
      column.at(r, static_cast<int64_t>(seed)) = 1;
    }
    // 256 lanes give a standard deviation of 4.4%. One column also carries its own weight.
    EXPECT_NEAR(estimate_over_truth(dense), 1, 0.2);
    EXPECT_NEAR(estimate_over_truth(rank_one), 1, 0.2);
    EXPECT_NEAR(estimate_over_truth(column), 1, 0.45);
  }
}

TEST(Sharding, ProfilesShowWhereTensorsDiffer) {
  std::mt19937_64 engine(7);
  Whole whole{Matrix::random(4 * 32, 128, engine), 32};
  std::vector<float> rows(whole.matrix.rows);
  const Fingerprint before = whole.print(rows);
  whole.matrix.at(2 * 32 + 9, 77) += 1;
  const Fingerprint after = whole.print(rows);
  for (size_t band = 0; band < row_bands; ++band) {
    EXPECT_EQ(after.row_profile[band] != before.row_profile[band], band == 2 * 16 + 9 / 2) << band;
  }
  for (size_t band = 0; band < column_bands; ++band) {
    EXPECT_EQ(after.column_profile[band] != before.column_profile[band], band == 77 / 2) << band;
  }
}

}  // namespace
}  // namespace rankscope::kernels
