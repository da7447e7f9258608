// Puts all ranks' times on one clock.
#pragma once

#include <optional>
#include <vector>

#include "viewer/model/step.h"

namespace rankscope::exports {

// Ranks that collectives link follow the lowest of them. The others follow their wall clocks.
class CommonClock {
 public:
  explicit CommonClock(const analysis::Run& run);

  // Call it for each step before asking about that step's records.
  void align(const analysis::Step& step);

  // In nanoseconds after the first process started. `rank_step` indexes `Step::rank_steps`.
  [[nodiscard]] int64_t at(size_t rank_step, uint64_t time_ns) const {
    return static_cast<int64_t>(time_ns + shifts_[rank_step]);
  }

  struct Interval {
    int64_t begin = 0;
    int64_t end = 0;
  };
  // When the device did the work that this record completes, if the record says.
  [[nodiscard]] std::optional<Interval> on_device(size_t rank_step, const trace::Record& end) const;

 private:
  // All are added modulo 2^64.
  std::vector<uint64_t> shifts_;
  std::vector<uint64_t> device_to_host_;
};

}  // namespace rankscope::exports
