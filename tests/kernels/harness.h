#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <source_location>
#include <string>
#include <vector>

#include "kernels/core/device.h"
#include "kernels/reference/matrix.h"

namespace rankscope::kernels {

using reference::Matrix;

// A tensor, and exactly its values for the reference.
struct Input {
  Tensor tensor;
  Matrix values;
};

// The reference gets the inputs as stored, so a kernel's error is its fp32 arithmetic plus one
// rounding to the output's dtype. The first may be `roundings` times 2^-24 of `magnitude`: the size
// of the terms that are added, or by default of the largest result.
struct Tolerance {
  double roundings = 0;
  double magnitude = 0;
};

// For a sum of `terms` terms of either sign. Its roundings add up like a random walk; the constant
// covers the operations on each term.
Tolerance sum_of(int64_t terms, double magnitude = 0);

// One device and dtype. Its matrices are strided, unaligned unless asked, and surrounded by NaN, so
// that a read outside one shows in the results; the destructor checks that nothing was written
// there. Every launch must be legal, on the CPU and as planned for sm_90.
class Harness : LaunchObserver {
 public:
  Harness(std::unique_ptr<Device> device, DType storage, bool aligned = false);
  Harness(const CpuOptions& options, DType storage) : Harness(make_cpu_device(options), storage) {}
  Harness(const Harness&) = delete;
  Harness& operator=(const Harness&) = delete;
  ~Harness() override;

  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

  Matrix normal(int64_t rows, int64_t columns, double deviation = 1);
  std::vector<int32_t> integers(int64_t count, int32_t lowest, int32_t highest);

  Input input(const Matrix& values, DType storage);
  Input input(const Matrix& values) { return input(values, dtype_); }
  Input input(int64_t rows, int64_t columns) { return input(normal(rows, columns)); }

  // Full of NaN, or of -1.
  Tensor output(int64_t rows, int64_t columns, DType storage);
  Tensor output(int64_t rows, int64_t columns) { return output(rows, columns, dtype_); }
  Tensor output_like(const Tensor& other) { return output(other.rows(), other.columns()); }

  // NaN and Inf must be where the reference has them.
  void expect_near(const Tensor& actual, const Matrix& expected, Tolerance tolerance,
                   std::source_location where = std::source_location::current());

  // Everything that expect_near has seen.
  [[nodiscard]] const std::vector<uint32_t>& result_bits() const { return result_bits_; }

 private:
  void on_launch(const LaunchPlan& plan, const Target& target, bool planned) override;

  std::unique_ptr<Device> device_;
  DType dtype_;
  bool aligned_;
  std::mt19937 random_{1};
  std::vector<Tensor> margins_;
  std::vector<uint32_t> result_bits_;
};

Matrix to_matrix(const Tensor& tensor);
Matrix slice(const Matrix& x, int64_t first_row, int64_t rows, int64_t first_column,
             int64_t columns);

// Runs the body for each dtype, in each way that the back end under test can run.
void on_every_variant(const std::function<void(Harness&)>& body);

template <class Case, class Body>
void on_every_case(const std::vector<Case>& table, const Body& body) {
  for (size_t i = 0; i < table.size(); ++i) {
    SCOPED_TRACE("case " + std::to_string(i));
    on_every_variant([&](Harness& harness) { body(harness, table[i]); });
  }
}

// The message of the KernelError that the call throws.
std::string error_of(const std::function<void()>& call);

}  // namespace rankscope::kernels
