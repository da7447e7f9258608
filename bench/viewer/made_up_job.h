// A made-up GPU job in TP x DP x PP, with a 1F1B schedule. docs/performance.md uses it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>

namespace rankscope::bench {

struct Shape {
  static constexpr int tp = 8;
  static constexpr int pp = 4;
  int dp = 32;
  int layers = 4;  // a stage
  int microbatches = 4;
  int steps = 10;
  std::string fault = "nan";  // or "hang", or "none"

  [[nodiscard]] int world() const { return tp * pp * dp; }
  [[nodiscard]] int rank_of(int stage, int replica, int member) const {
    return member + tp * (replica + dp * stage);
  }

  // The fault comes in the forward pass of an MLP, two steps before the job would have ended.
  [[nodiscard]] int faulty_step() const { return std::max(steps - 3, 0); }
  [[nodiscard]] int faulty_replica() const { return dp * 2 / 3; }
  [[nodiscard]] int faulty_layer() const { return 2 * layers + layers / 2; }
  [[nodiscard]] int faulty_rank() const { return rank_of(2, faulty_replica(), 5); }
};

// Returns the number of records.
uint64_t write_job(const std::filesystem::path& folder, const Shape& shape);

// About how many records a step has.
uint64_t records_a_step(const Shape& shape);

}  // namespace rankscope::bench
