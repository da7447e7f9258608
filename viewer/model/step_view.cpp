#include "viewer/model/step_view.h"

#include <atomic>

#include "formats/base/parallel.h"

namespace rankscope::analysis {

uint64_t StepView::new_pattern() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

void StepView::move_to(int64_t number) {
  const bool repeats = loader_.load(number, step) && causality.still_pairs_alike();
  if (!repeats) pattern_ = new_pattern();
  if (repeats && !assembly.rests_on_values()) return;
  parallel_for(2, [&](size_t task) {
    if (task == 0) {
      assembly = Assembly(step);
    } else if (!repeats) {
      causality = Causality(step);
    }
  });
}

}  // namespace rankscope::analysis
