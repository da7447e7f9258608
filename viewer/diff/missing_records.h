// Where a trace lacks records, the first difference that it shows need not be the first there was.
#pragma once

#include <unordered_set>

#include "viewer/diff/measure/comparison.h"
#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// The pieces of one step of b that were compared with the reference.
class ComparedRecords {
 public:
  void add(const Comparison& comparison);

  // Takes the blame off the finding's ranks, unless all that they made `tensor` from was compared.
  // Returns whether it was.
  bool confirm_or_weaken(const StepView& view, const WholeTensor& tensor, Finding& finding) const;

 private:
  [[nodiscard]] bool has(const Record& tensor) const;
  [[nodiscard]] bool has_all_before(const Event& piece) const;
  [[nodiscard]] bool has_inputs_of(const RankStep& rank_step, const Record& operation) const;
  void add_uncompared_senders(const StepView& view, const Event& piece, const Record& operation,
                              Ranks& senders) const;

  std::unordered_set<const Record*> records_;
};

}  // namespace rankscope::analysis
