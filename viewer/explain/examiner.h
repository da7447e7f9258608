// Runs every detector over one run, step by step.
#pragma once

#include <functional>
#include <set>

#include "viewer/explain/batch.h"
#include "viewer/explain/non_finite.h"
#include "viewer/explain/sums.h"

namespace rankscope::analysis {

class Examiner {
 public:
  // The run must outlive this.
  explicit Examiner(const Run& run) : run_(run) {}

  // The step's findings in logical time. Steps come in order, and each warning or note comes once.
  std::vector<Clue> examine(const StepView& view);

  // Examines these steps up to the first that has an error, and then how the run ended. `go_on` is
  // asked before each step; once it returns false, the findings so far are returned.
  std::vector<Finding> examine_steps(const std::vector<int64_t>& steps,
                                     const std::function<bool()>& go_on = {});

  // After `examine_steps` found no error: why the run still cannot be called healthy.
  [[nodiscard]] const std::vector<Finding>& doubts() const { return doubts_; }

  [[nodiscard]] int64_t tensors_seen() const { return tensors_; }
  [[nodiscard]] const std::vector<Series>& series() const { return series_; }

 private:
  void excuse_skipped_step(const StepView& view, std::vector<Clue>& clues);
  void add_consequences(const StepView& view, std::vector<Clue>& clues) const;
  void conclude(std::vector<Finding>& findings);

  const Run& run_;
  std::optional<uint64_t> healthy_pattern_;
  Trends trends_;
  Reductions reductions_;
  RepeatedData repeated_data_;
  std::set<std::pair<Kind, Severity>> said_;
  // Steps that the loss scaler skipped, and what overflowed in the last step if it was one of them.
  std::vector<int64_t> skipped_;
  std::optional<Finding> last_overflow_;
  std::string first_overflow_;
  int64_t tensors_ = 0;
  int64_t pending_ = 0;
  std::vector<Finding> doubts_;
  std::vector<Series> series_;
};

// Says which of the trace's attempts the report is about.
void name_attempt(Report& report, const Run& run, size_t attempts);

// Says what the run's step and site filters left in, and what its recorder could not see, if either
// applies.
std::optional<Finding> note_filters(const Run& run);

}  // namespace rankscope::analysis
