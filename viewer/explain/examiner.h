// Runs every detector over one run, step by step.
#pragma once

#include <functional>
#include <set>

#include "viewer/explain/detectors.h"
#include "viewer/explain/dropped_passes.h"
#include "viewer/explain/loop.h"
#include "viewer/explain/loss_scaler.h"
#include "viewer/explain/transfers.h"
#include "viewer/model/scope.h"

namespace rankscope::analysis {

class Examiner {
 public:
  // The run must outlive this. How it ended counts only if the scope reaches that far.
  explicit Examiner(const Run& run, Scope scope = {});

  // The findings of a step, or of a part, in logical time. Steps and parts come in order, and each
  // warning or note comes once.
  std::vector<Clue> examine(const StepView& view);
  // The same for all parts of a step, up to the first with an error.
  std::vector<Clue> examine(StepView& view, int64_t step);

  // Examines these steps up to the first that has an error, and then how the run ended. `go_on` is
  // asked before each step; once it returns false, the findings so far are returned.
  std::vector<Finding> examine_steps(const std::vector<int64_t>& steps,
                                     const std::function<bool()>& go_on = {});

  // It is shown each step that is examined, so that another analysis need not load it again.
  void observe(std::function<void(const StepView&)> observer) {
    observers_.push_back(std::move(observer));
  }

  // After `examine_steps` found no error: why the run still cannot be called healthy.
  [[nodiscard]] const std::vector<Finding>& gaps() const { return gaps_; }

  [[nodiscard]] const std::vector<int64_t>& steps_seen() const { return steps_; }
  [[nodiscard]] int64_t tensors_seen() const { return tensors_; }
  [[nodiscard]] const std::vector<Series>& series() const { return series_; }

 private:
  void add_consequences(const StepView& view, std::vector<Clue>& clues) const;
  void weigh_steps_outside(Finding& finding) const;
  void conclude(std::vector<Finding>& findings);

  const Run& run_;
  Scope scope_;
  std::vector<Detector> detectors_;
  std::vector<std::function<void(const StepView&)>> observers_;
  Loop loop_;
  // Only if `examine_steps` gets all the steps. A diff judges a run by the other, not by its past.
  bool follows_history_ = false;
  LossScaler loss_scaler_;
  Transfers transfers_;
  DroppedPasses dropped_passes_;
  std::optional<uint64_t> healthy_pattern_;
  std::set<std::pair<Kind, Severity>> reported_;
  std::vector<int64_t> steps_;
  std::vector<int64_t> pending_steps_;
  int64_t last_step_with_tensors_ = -1;
  int64_t tensors_ = 0;
  int64_t pending_ = 0;
  std::vector<Finding> gaps_;
  std::vector<Series> series_;
};

}  // namespace rankscope::analysis
