// Where a trace lacks records, the first difference that it shows need not be the first there was.
#pragma once

#include <unordered_set>

#include "viewer/diff/measure/comparison.h"
#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// The records of one step of b that were compared with the reference.
using ComparedRecords = std::unordered_set<const Record*>;
void add_compared(const Comparison& comparison, ComparedRecords& compared);

// Takes the blame off the finding's ranks, unless all that they made `tensor` from was compared.
// Returns whether it was.
bool confirm_or_weaken(const StepView& view, const ComparedRecords& compared,
                       const WholeTensor& tensor, Finding& finding);

}  // namespace rankscope::analysis
