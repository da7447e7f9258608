// Judges the training loop with no reference: audits the optimizer, and follows the run's history.
#pragma once

#include <optional>
#include <vector>

#include "viewer/explain/audit/buffers.h"
#include "viewer/explain/audit/carry_over.h"
#include "viewer/explain/audit/progress.h"
#include "viewer/explain/history/spikes.h"

namespace rankscope::analysis {

class Loop {
 public:
  // What the step's updates show by themselves.
  std::vector<Clue> audit(const StepView& view);
  // For a step that was audited, and had no error.
  void remember(const StepView& view);
  // Adds what only the steps together show. A spike goes ahead of the NaN that it led to.
  void conclude(const Run& run, std::vector<Finding>& findings) const;

 private:
  std::optional<uint64_t> pattern_;
  std::vector<Update> updates_;
  bool is_new_ = true;  // `remember` has not seen this assembly
  int64_t audited_ = 0;
  bool began_with_equal_shards_ = false;
  FiniteBuffers buffers_;
  CarryOver carry_over_;
  WeightProgress progress_;
  Spikes spikes_;
};

}  // namespace rankscope::analysis
