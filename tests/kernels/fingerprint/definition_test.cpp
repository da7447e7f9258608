// The fingerprint of one piece: its statistics, and the agreement of every path that computes it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cfloat>
#include <cstring>
#include <fstream>

#include "kernels/fingerprint/element.h"
#include "kernels/fingerprint/row_kernels.h"
#include "tests/kernels/fingerprint/matrix.h"
#include "tests/kernels/fingerprint/vectors.h"

namespace rankscope::kernels {
namespace {

using testing::HasSubstr;

constexpr float infinity = std::numeric_limits<float>::infinity();

// Float partial sums of at most 64 terms keep within a few float epsilons of the tensor's norm.
void expect_same(const Fingerprint& a, const Fingerprint& b) {
  const double rounding = 4 * FLT_EPSILON * std::sqrt(a.sum_of_squares);
  EXPECT_EQ(a.hash, b.hash);
  EXPECT_EQ(a.count, b.count);
  EXPECT_EQ(a.min, b.min);
  EXPECT_EQ(a.max, b.max);
  EXPECT_EQ(a.zero_count, b.zero_count);
  EXPECT_EQ(a.nan_count, b.nan_count);
  EXPECT_EQ(a.positive_inf_count, b.positive_inf_count);
  EXPECT_EQ(a.negative_inf_count, b.negative_inf_count);
  EXPECT_EQ(a.first_non_finite, b.first_non_finite);
  EXPECT_NEAR(a.sum, b.sum, rounding * std::sqrt(a.count));
  EXPECT_NEAR(a.sum_of_squares, b.sum_of_squares, 8 * FLT_EPSILON * a.sum_of_squares);
  EXPECT_LE(distance(a.sketch, b.sketch), rounding);
  EXPECT_LE(distance(a.row_profile, b.row_profile), rounding);
  EXPECT_LE(distance(a.column_profile, b.column_profile), rounding);
}

TEST(Fingerprint, CountsAndSumsTheFiniteValues) {
  Matrix matrix{2, 4, {1, -2, 0, NAN, infinity, -infinity, -0.0F, 4}};
  const Fingerprint print = matrix.print();
  EXPECT_EQ(print.count, 8U);
  EXPECT_EQ(print.min, -2);
  EXPECT_EQ(print.max, 4);
  EXPECT_EQ(print.sum, 3);
  EXPECT_EQ(print.sum_of_squares, 21);
  EXPECT_EQ(print.nan_count, 1U);
  EXPECT_EQ(print.positive_inf_count, 1U);
  EXPECT_EQ(print.negative_inf_count, 1U);
  EXPECT_EQ(print.zero_count, 2U);
  EXPECT_EQ(print.first_non_finite, (Coordinate{0, 3}));
  EXPECT_EQ(print.sketch, (Matrix{2, 4, {1, -2, 0, 0, 0, 0, 0, 4}}.print().sketch));
}

TEST(Fingerprint, TakesScalarsAndEmptyTensors) {
  const float value = 2.5F;
  EXPECT_EQ(fingerprint({&value, DType::f32, {}}).sum, 2.5);
  for (const Matrix& empty : {Matrix{0, 64, {}}, Matrix{64, 0, {}}}) {
    EXPECT_EQ(find_placement_error({nullptr, DType::f32, empty.axes()}), nullptr);
    EXPECT_EQ(empty.print().count, 0U);
  }
}

// Random bits give the floats every exponent, with NaN and Inf, and the integers every size.
std::vector<std::byte> random_elements(DType dtype, size_t count, bool any_bits,
                                       std::mt19937_64& engine) {
  std::vector<std::byte> bytes(count * size_of(dtype));
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = engine();
    if (!any_bits) {
      const auto real = std::bit_cast<uint32_t>(std::normal_distribution<float>()(engine));
      const uint64_t small = bits % 4000 - (dtype == DType::u32 ? 0 : 2000);
      bits = dtype == DType::f32    ? real
             : dtype == DType::bf16 ? real >> 16
             : dtype == DType::f16  ? bits & 0xbfff
                                    : small;
      if (i % 37 == 0) bits = 0;
    }
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  return bytes;
}

TEST(Fingerprint, EveryVectorPathMatchesTheScalarDefinition) {
  std::mt19937_64 engine(1);
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::i8, DType::u8, DType::i16,
                            DType::u16, DType::i32, DType::u32, DType::i64}) {
    for (const int64_t columns : {1, 16, 47, 128, 2500}) {
      for (const int64_t column_stride : {1, 3}) {
        for (const bool any_bits : {false, true}) {
          constexpr int64_t rows = 70;
          const auto bytes =
              random_elements(dtype, rows * columns * column_stride, any_bits, engine);
          const IndexRange shard[] = {{5 * (columns % 2), columns}};
          const PlacedAxis axes[] = {
              {AxisRole::row, rows, columns * column_stride},
              {AxisRole::column, columns, column_stride, columns + 9, shard}};
          const PlacedTensor tensor{bytes.data(), dtype, axes};
          std::vector<float> expected_rows(rows);
          const Fingerprint expected = fingerprint(tensor, expected_rows, nullptr);
          for (const RowKernels& kernels : supported_row_kernels()) {
            SCOPED_TRACE(testing::Message() << kernels.name << ' ' << name_of(dtype) << ' '
                                            << columns << ' ' << column_stride << ' ' << any_bits);
            std::vector<float> actual_rows(rows);
            expect_same(expected, fingerprint(tensor, actual_rows, &kernels));
            if (any_bits) continue;
            EXPECT_LE(distance(expected_rows, actual_rows),
                      4 * FLT_EPSILON * std::sqrt(expected.sum_of_squares));
          }
        }
      }
    }
  }
}

// The vector path sums many rows before it looks whether floats could hold them.
TEST(Fingerprint, ARowThatFloatsCannotSumSpoilsNoOther) {
  std::mt19937_64 engine(6);
  for (const float odd : {std::numeric_limits<float>::quiet_NaN(), -infinity, FLT_MAX}) {
    for (const int64_t row : {0, 63, 64, 130, 298}) {
      Matrix matrix = Matrix::random(299, 80, engine);
      matrix.at(row, row % 80) = odd;
      const auto axes = matrix.axes();
      const PlacedTensor tensor{matrix.values.data(), DType::f32, axes};
      std::vector<float> expected_rows(matrix.rows);
      const Fingerprint expected = fingerprint(tensor, expected_rows, nullptr);
      for (const RowKernels& kernels : supported_row_kernels()) {
        SCOPED_TRACE(testing::Message() << kernels.name << ' ' << odd << ' ' << row);
        std::vector<float> rows(matrix.rows);
        expect_same(expected, fingerprint(tensor, rows, &kernels));
        // Each is a sum of 80 terms of about 1, and the odd row's is exact.
        EXPECT_THAT(rows, testing::Pointwise(testing::FloatNear(1e-5F), expected_rows));
      }
    }
  }
}

TEST(Fingerprint, MatchesTheTestVectorsOfSketchVersionOne) {
  check_test_vectors(VECTORS, [](std::span<const float> values, std::span<const PlacedAxis> axes) {
    return fingerprint({values.data(), DType::f32, axes});
  });
}

TEST(Fingerprint, ItsOwnRoundingStaysBelowTheNoiseBetweenLayouts) {
  std::mt19937_64 engine(2);
  for (const int64_t columns : {512, 1024}) {
    const Matrix matrix = Matrix::random(2048, columns, engine);
    const auto axes = matrix.axes();
    const PlacedTensor tensor{matrix.values.data(), DType::f32, axes};
    const Fingerprint exact = fingerprint(tensor, {}, nullptr);
    for (const RowKernels& kernels : supported_row_kernels()) {
      EXPECT_LT(distance(exact.sketch, fingerprint(tensor, {}, &kernels).sketch),
                1.5e-7 * std::sqrt(exact.sum_of_squares))
          << kernels.name;
    }
  }
}

TEST(Fingerprint, HugeAndTinyValuesNeitherOverflowNorVanish) {
  for (const float value : {-FLT_MAX, 1e-30F, FLT_TRUE_MIN}) {
    const Matrix matrix{32, 64, std::vector<float>(32 * 64, value)};
    const Fingerprint print = matrix.print();
    const double norm = std::abs(double{value}) * std::sqrt(32 * 64);
    EXPECT_NEAR(std::sqrt(print.sum_of_squares) / norm, 1, 1e-12);
    EXPECT_NEAR(distance(print.sketch, Fingerprint().sketch) / norm, 1, 0.25);
  }
}

TEST(Fingerprint, DoesNotDependOnTheOrderInMemory) {
  constexpr int64_t samples = 3;
  constexpr int64_t positions = 10;
  constexpr int64_t heads = 4;
  constexpr int64_t head_size = 24;
  constexpr int64_t width = heads * head_size;
  std::mt19937_64 engine(3);
  Matrix packed = Matrix::random(samples * positions, width, engine);
  std::vector<IndexRange> keys;
  for (int64_t s = 0; s < samples; ++s) keys.push_back({s << token_position_bits, positions});
  const PlacedAxis packed_axes[] = {{AxisRole::token, packed.rows, width, positions, keys},
                                    {AxisRole::column, width, 1}};

  // [head, position, sample, channel], with the positions stored backwards.
  std::vector<float> moved;
  for (int64_t h = 0; h < heads; ++h) {
    for (int64_t p = positions - 1; p >= 0; --p) {
      for (int64_t s = 0; s < samples; ++s) {
        const float* head = &packed.at(s * positions + p, h * head_size);
        moved.insert(moved.end(), head, head + head_size);
      }
    }
  }
  const PlacedAxis moved_axes[] = {{AxisRole::column, heads, positions * samples * head_size},
                                   {AxisRole::position, positions, -samples * head_size},
                                   {AxisRole::sample, samples, head_size},
                                   {AxisRole::column, head_size, 1}};
  expect_same(fingerprint({packed.values.data(), DType::f32, packed_axes}),
              fingerprint({&moved[(positions - 1) * samples * head_size], DType::f32, moved_axes}));
}

TEST(Fingerprint, CountsPaddingApart) {
  std::mt19937_64 engine(4);
  Matrix padded = Matrix::random(6, 64, engine);
  const IndexRange rows[] = {{0, 4}, {-1, 2}};
  const IndexRange columns[] = {{0, 40}, {-1, 24}};
  const PlacedAxis axes[] = {{AxisRole::row, 6, 64, 4, rows},
                             {AxisRole::column, 64, 1, 40, columns}};
  const PlacedAxis real[] = {{AxisRole::row, 4, 64}, {AxisRole::column, 40, 1}};
  padded.at(5, 3) = NAN;
  padded.at(2, 50) = -infinity;
  const Fingerprint print = fingerprint({padded.values.data(), DType::f32, axes});
  expect_same(fingerprint({padded.values.data(), DType::f32, real}), print);
  EXPECT_EQ(print.padding_count, 6U * 64 - 4 * 40);
  EXPECT_EQ(print.padding_non_finite_count, 2U);
  EXPECT_EQ(print.first_padding_non_finite, (Coordinate{2, 50}));
}

TEST(Fingerprint, AnyFlippedBitChangesTheHash) {
  std::mt19937_64 engine(5);
  Matrix matrix = Matrix::random(5, 37, engine);
  const uint64_t hash = matrix.print().hash;
  for (float& value : matrix.values) {
    const float before = value;
    for (int bit = 0; bit < 32; ++bit) {
      value = std::bit_cast<float>(std::bit_cast<uint32_t>(before) ^ (1U << bit));
      ASSERT_NE(matrix.print().hash, hash);
    }
    value = before;
  }
}

TEST(Fingerprint, DecodesSmallFloats) {
  const auto decode = [](DType dtype, uint16_t bits) {
    return load_element(dtype, reinterpret_cast<const std::byte*>(&bits)).value;
  };
  EXPECT_EQ(decode(DType::f16, 0x7bff), 65504);
  EXPECT_EQ(decode(DType::f16, 0x8001), -0x1p-24);
  EXPECT_EQ(decode(DType::f8_e4m3, 0x7e), 448);
  EXPECT_EQ(decode(DType::f8_e4m3, 0x01), 0x1p-9);
  EXPECT_TRUE(std::isnan(decode(DType::f8_e4m3, 0xff)));
  EXPECT_EQ(decode(DType::f8_e5m2, 0x7b), 57344);
  EXPECT_EQ(decode(DType::f8_e5m2, 0xfc), -infinity);
}

TEST(Fingerprint, NamesWhatIsWrongWithAPlacement) {
  const float data[8] = {};
  const auto error = [&](std::initializer_list<PlacedAxis> axes) {
    const char* message = find_placement_error({data, DType::f32, {axes.begin(), axes.size()}});
    return std::string(message == nullptr ? "none" : message);
  };
  const IndexRange half[] = {{4, 4}};
  const int64_t indices[] = {0, 9};
  EXPECT_EQ(error({{AxisRole::row, 4, 1, 8, half}}), "none");
  EXPECT_THAT(error({{AxisRole::row, 4, 1, 7, half}}), HasSubstr("beyond its extent"));
  EXPECT_THAT(error({{AxisRole::row, 2, 1, 8, {}, indices}}), HasSubstr("beyond its extent"));
  EXPECT_THAT(error({{AxisRole::row, 5, 1, 8, half}}), HasSubstr("fall short"));
  EXPECT_THAT(error({{AxisRole::row, 3, 1, 8, half}}), HasSubstr("exceed"));
  EXPECT_THAT(error({{AxisRole::token, 2, 1}, {AxisRole::position, 2, 2}}), HasSubstr("two axes"));
  EXPECT_THAT(error({{AxisRole::row, int64_t{1} << 40, 0}, {AxisRole::row, int64_t{1} << 40, 0}}),
              HasSubstr("too large"));
}

}  // namespace
}  // namespace rankscope::kernels
