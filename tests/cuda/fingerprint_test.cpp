#include "kernels/cuda/fingerprint.h"

#include <cmath>
#include <cstring>

#include "kernels/cuda/cuda.h"
#include "tests/kernels/fingerprint/vectors.h"
#include "tests/kernels/harness.h"

namespace rankscope::kernels {
namespace {

class CudaFingerprint : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = cuda_unavailable(); !reason.empty()) GTEST_SKIP() << reason;
    device_ = make_cuda_device();
  }

  // `first` is the offset, in bytes, of the element at index 0.
  std::unique_ptr<cuda::PendingFingerprint> on_device(std::span<const std::byte> bytes,
                                                      size_t first, DType dtype,
                                                      std::span<const PlacedAxis> axes) {
    const Tensor memory = device_->allocate(DType::u8, 1, std::ssize(bytes));
    device_->upload(bytes, memory);
    auto pending = std::make_unique<cuda::PendingFingerprint>(
        PlacedTensor{static_cast<std::byte*>(memory.address()) + first, dtype, axes},
        cuda::PendingFingerprint::Wanted{true, true},
        static_cast<cudaStream_t>(device_->queue()->stream));
    device_->synchronize();
    EXPECT_TRUE(pending->ready());
    return pending;
  }

 private:
  std::unique_ptr<Device> device_;
};

template <class T>
void expect_close(std::span<const T> actual, std::span<const T> expected, double norm) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 1e-6 * norm) << i;
}

TEST_F(CudaFingerprint, MatchesTheTestVectorsOfSketchVersionOne) {
  check_test_vectors(VECTORS, [&](std::span<const float> values, std::span<const PlacedAxis> axes) {
    return on_device(std::as_bytes(values), 0, DType::f32, axes)->fingerprint();
  });
}

TEST_F(CudaFingerprint, AgreesWithTheCpuOnEveryDtypeAndPlacement) {
  const IndexRange zigzag[] = {{3, 30}, {-1, 4}, {90, 36}};
  const IndexRange ragged[] = {{5, 290}, {-1, 3}, {400, 7}};
  const int64_t picked[] = {7, 8, 9, -1, 2};
  const std::vector<std::vector<PlacedAxis>> placements = {
      {},
      {{AxisRole::row, 0, 8}, {AxisRole::column, 8, 1}},
      {{AxisRole::token, 70, 1, 128, zigzag}},
      {{AxisRole::token, 70, 300, 128, zigzag}, {AxisRole::column, 300, 1, 500, ragged}},
      {{AxisRole::column, 5, 600, 12, {}, picked},
       {AxisRole::sample, 3, 0},
       {AxisRole::position, 40, 15},
       {AxisRole::column, 7, -2}}};
  std::mt19937 random(1);
  for (int number = 1; number <= static_cast<int>(DType::f8_e5m2); ++number) {
    const auto dtype = static_cast<DType>(number);
    // Random bits hold NaN, huge and tiny values. The squares of random doubles would overflow.
    std::vector<std::byte> bytes(21016 * size_of(dtype));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    for (size_t i = 7; dtype == DType::f64 && i < bytes.size(); i += 8) bytes[i] = std::byte{0x3f};
    std::fill_n(&bytes[40 * size_of(dtype)], 16, std::byte{0});
    const size_t first = 16 * size_of(dtype);
    for (size_t i = 0; i < placements.size(); ++i) {
      SCOPED_TRACE(std::string(name_of(dtype)) + ", placement " + std::to_string(i));
      const PlacedTensor tensor{&bytes[first], dtype, placements[i]};
      std::vector<float> projections(count_rows(tensor));
      const Fingerprint expected = fingerprint(tensor, projections);
      const auto pending = on_device(bytes, first, dtype, placements[i]);
      const Fingerprint actual = pending->fingerprint();
      const auto exact = [](const Fingerprint& f) {
        return std::tuple(f.count, f.min, f.max, f.nan_count, f.positive_inf_count,
                          f.negative_inf_count, f.zero_count, f.first_non_finite, f.padding_count,
                          f.padding_non_finite_count, f.first_padding_non_finite, f.hash);
      };
      EXPECT_TRUE(exact(actual) == exact(expected));
      const double norm = std::sqrt(expected.sum_of_squares);
      EXPECT_NEAR(actual.sum, expected.sum, 1e-5 * norm);
      EXPECT_NEAR(std::sqrt(actual.sum_of_squares), norm, 1e-6 * norm);
      expect_close<double>(actual.sketch, expected.sketch, norm);
      expect_close<double>(actual.row_profile, expected.row_profile, norm);
      expect_close<double>(actual.column_profile, expected.column_profile, norm);
      if (norm < 1e37) expect_close<float>(pending->row_projections(), projections, norm);
    }
  }
}

TEST_F(CudaFingerprint, BringsTheValuesInRowMajorOrder) {
  const std::vector<int32_t> stored = {1, 4, 2, 5, 3, 6};
  const PlacedAxis axes[] = {{AxisRole::row, 2, 1}, {AxisRole::column, 3, 2}};
  const auto pending = on_device(std::as_bytes(std::span(stored)), 0, DType::i32, axes);
  std::vector<int32_t> values(6);
  ASSERT_EQ(pending->values().size(), 24);
  std::memcpy(values.data(), pending->values().data(), 24);
  EXPECT_EQ(values, (std::vector{1, 2, 3, 4, 5, 6}));
}

}  // namespace
}  // namespace rankscope::kernels
