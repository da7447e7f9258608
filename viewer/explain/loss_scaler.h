// A loss scaler finds its scale by overflowing the gradients and skipping that step's update.
#pragma once

#include "viewer/explain/ending.h"
#include "viewer/model/step_view.h"

namespace rankscope::analysis {

class LossScaler {
 public:
  // Takes out the errors that an overflow explains, if the step was skipped and the scale has not
  // collapsed.
  void excuse_overflows(const StepView& view, std::vector<Clue>& clues);

  // If the run failed for no visible reason right after a skipped step, that overflow is the cause.
  void explain_failure(Ending& ending) const;
  // Notes the skipped steps, and adds a gap if no step was applied.
  void report(const Run& run, std::vector<Finding>& findings, std::vector<Finding>& gaps) const;

 private:
  [[nodiscard]] bool has_collapsed(std::optional<double> scale) const;
  void describe_collapse(std::optional<double> scale, Finding& overflow) const;

  // The latest steps that were skipped in a row, and the highest scale so far.
  int64_t streak_ = 0;
  double highest_scale_ = 0;
  std::vector<int64_t> skipped_;
  std::string first_overflow_;            // its place
  std::optional<Finding> last_overflow_;  // only if it is in the latest step
};

}  // namespace rankscope::analysis
