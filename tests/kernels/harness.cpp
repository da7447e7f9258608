#include "tests/kernels/harness.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace rankscope::kernels {
namespace {

// The most that rounding to nearest can change a value.
double rounding_error(DType dtype, double value) {
  if (dtype == DType::bf16) return 0x1p-8 * std::abs(value);
  if (dtype == DType::f16) return std::max(0x1p-11 * std::abs(value), 0x1p-25);
  return 0x1p-24 * std::abs(value);
}

}  // namespace

Tolerance sum_of(int64_t terms, double magnitude) { return {4 + std::sqrt(terms), magnitude}; }

Harness::Harness(std::unique_ptr<Device> device, DType storage, bool aligned)
    : device_(std::move(device)), dtype_(storage), aligned_(aligned) {
  device_->observe_launches(this, find_target("sm_90"));
}

void Harness::on_launch(const LaunchPlan& plan, const Target& target, bool /*planned*/) {
  EXPECT_EQ(launch_error(plan, target), "") << plan.kernel;
}

Harness::~Harness() {
  for (const Tensor& margin : margins_) {
    std::vector<std::byte> bytes(margin.bytes());
    device_->download(margin, bytes);
    EXPECT_EQ(std::ranges::count(bytes, std::byte{0xff}), std::ssize(bytes))
        << "a kernel wrote outside its tensor";
  }
}

Matrix Harness::normal(int64_t rows, int64_t columns, double deviation) {
  std::normal_distribution<double> distribution(0, deviation);
  Matrix matrix(rows, columns);
  for (double& value : matrix.values) value = distribution(random_);
  return matrix;
}

std::vector<int32_t> Harness::integers(int64_t count, int32_t lowest, int32_t highest) {
  std::uniform_int_distribution<int32_t> distribution(lowest, highest);
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = distribution(random_);
  return values;
}

Input Harness::input(const Matrix& values, DType storage) {
  const std::vector<float> floats(values.values.begin(), values.values.end());
  const Tensor tensor = output(values.rows, values.columns, storage);
  device_->copy(from_floats(*device_, storage, values.rows, values.columns, floats), tensor);
  return {tensor, to_matrix(tensor)};
}

Tensor Harness::output(int64_t rows, int64_t columns, DType storage) {
  const int64_t before = aligned_ ? 8 : 1;
  const int64_t after = aligned_ ? 8 - columns % 8 : 2;
  const Tensor whole = device_->allocate(storage, rows + 2, before + columns + after);
  const Tensor band = whole.slice_rows(1, rows);
  margins_.insert(margins_.end(),
                  {whole.slice_rows(0, 1), whole.slice_rows(rows + 1, 1),
                   band.slice_columns(0, before), band.slice_columns(before + columns, after)});
  return band.slice_columns(before, columns);
}

void Harness::expect_near(const Tensor& actual, const Matrix& expected, Tolerance tolerance,
                          std::source_location where) {
  const testing::ScopedTrace trace(where.file_name(), static_cast<int>(where.line()), "compared");
  ASSERT_EQ(actual.rows(), expected.rows);
  ASSERT_EQ(actual.columns(), expected.columns);
  double magnitude = tolerance.magnitude;
  for (const double value : expected.values) {
    if (tolerance.magnitude == 0 && std::isfinite(value)) {
      magnitude = std::max(magnitude, std::abs(value));
    }
  }
  const double arithmetic = tolerance.roundings * 0x1p-24 * magnitude;

  const std::vector<float> values = to_floats(actual);
  for (size_t i = 0; i < values.size(); ++i) {
    const double wanted = expected.values[i];
    result_bits_.push_back(std::bit_cast<uint32_t>(values[i]));
    const double limit = arithmetic + rounding_error(actual.dtype(), std::abs(wanted) + arithmetic);
    const bool agrees = std::isnan(wanted)   ? std::isnan(values[i])
                        : std::isinf(wanted) ? values[i] == wanted
                                             : std::abs(values[i] - wanted) <= limit;
    if (agrees) continue;
    FAIL() << actual.describe() << " has " << values[i] << " at row " << i / expected.columns
           << ", column " << i % expected.columns << ", not " << wanted << ": off by "
           << std::abs(values[i] - wanted) << " where " << limit << " is allowed";
  }
}

Matrix to_matrix(const Tensor& tensor) {
  Matrix matrix(tensor.rows(), tensor.columns());
  std::ranges::copy(to_floats(tensor), matrix.values.begin());
  return matrix;
}

Matrix slice(const Matrix& x, int64_t first_row, int64_t rows, int64_t first_column,
             int64_t columns) {
  Matrix part(rows, columns);
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) part(i, j) = x(first_row + i, first_column + j);
  }
  return part;
}

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const KernelError& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace rankscope::kernels
