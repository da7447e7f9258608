#include "viewer/explain/loop.h"

#include <algorithm>

#include "viewer/explain/audit/agreement.h"

namespace rankscope::analysis {

std::vector<Clue> Loop::audit(const StepView& view) {
  if (std::exchange(pattern_, view.pattern()) != view.pattern() ||
      view.assembly.rests_on_values()) {
    updates_ = updates_of(view.assembly);
    is_new_ = true;
  }
  std::vector<Clue> clues;
  const auto add = [&](std::optional<Clue> clue) {
    if (clue) clues.push_back(std::move(*clue));
    return clue.has_value();
  };
  add(find_differing_buffer(view));
  add(buffers_.add_step(view));
  if (!view.step.finished()) return clues;
  add(find_differing_settings(view, updates_));
  // By then a warm-up's rate has moved the weights.
  constexpr int64_t second_look = 3;
  if (audited_ == 0) began_with_equal_shards_ = add(find_equal_shards(view, updates_, false));
  if (audited_ == second_look && began_with_equal_shards_)
    add(find_equal_shards(view, updates_, true));
  ++audited_;
  std::ranges::move(carry_over_.add_step(view, updates_), std::back_inserter(clues));
  return clues;
}

void Loop::remember(const StepView& view) {
  if (!view.step.finished()) return;
  spikes_.add_step(view, std::exchange(is_new_, false), updates_,
                   progress_.add_step(view, updates_));
}

void Loop::conclude(const Run& run, std::vector<Finding>& findings) const {
  const auto failure = std::ranges::find(findings, Severity::error, &Finding::severity);
  const bool failed = failure != findings.end();
  const bool overflowed = failed && failure->kind == Kind::non_finite;
  std::vector<Finding> own = spikes_.conclude(overflowed);
  std::ranges::move(progress_.conclude(run), std::back_inserter(own));
  findings.insert(failed && !overflowed ? findings.end() : findings.begin(), own.begin(),
                  own.end());
}

}  // namespace rankscope::analysis
