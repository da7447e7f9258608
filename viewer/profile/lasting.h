// What `profile` would find in a run, for a caller that loads its steps for another purpose.
#pragma once

#include <deque>
#include <vector>

#include "viewer/model/scope.h"
#include "viewer/profile/memory.h"

namespace rankscope::profile {

// Gives only what lasts and costs much, as warnings, since a busy machine must not alarm anyone who
// has not asked about speed. Neither its memory nor its own loading grows with the run.
class LastingCosts {
 public:
  // The run must outlive this.
  LastingCosts(const analysis::Run& run, const analysis::Scope& scope);

  // Steps come in order.
  void observe(const analysis::Step& step);

  [[nodiscard]] std::vector<analysis::Finding> of_memory() const;
  // Times a few stretches of the run, among them the slowest that it was shown.
  [[nodiscard]] std::vector<analysis::Finding> of_time() const;

 private:
  [[nodiscard]] std::vector<std::vector<int64_t>> choose_stretches() const;

  const analysis::Run& run_;
  analysis::Scope scope_;
  size_t affordable_steps_;
  size_t stretch_;
  bool is_even_;  // the job is large, and no step that was looked at gave a reason to time it
  MemoryGrowth memory_;
  std::deque<std::pair<int64_t, uint64_t>> latest_;  // steps, and their nanoseconds
  int64_t slowest_start_ = 0;
  uint64_t slowest_time_ = 0;
};

}  // namespace rankscope::profile
