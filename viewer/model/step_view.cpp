#include "viewer/model/step_view.h"

#include <atomic>

#include "formats/base/parallel.h"
#include "viewer/model/step_parts.h"

namespace rankscope::analysis {

uint64_t StepView::new_pattern() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

void StepView::move_to(int64_t number) { move_together({this}, number); }

void StepView::move_together(const std::vector<StepView*>& views, int64_t number) {
  std::vector<const Run*> runs;
  runs.reserve(views.size());
  for (const StepView* view : views) runs.push_back(&view->run);
  const auto parts = std::make_shared<const StepParts>(runs, number, views.front()->parts_.get());
  parallel_for(views.size(), [&](size_t i) {
    views[i]->parts_ = parts;
    views[i]->load(0);
  });
}

bool StepView::next_part() {
  if (parts_ == nullptr || part_ + 1 >= parts_->count()) return false;
  load(part_ + 1);
  return true;
}

void StepView::load(size_t number_of_part) {
  part_ = number_of_part;
  const bool repeats = loader_.load(*parts_, part_, step) && causality.still_pairs_alike();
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
