#include "viewer/explain/history/drifts.h"

#include <algorithm>

#include "viewer/explain/history/causes.h"

namespace rankscope::analysis {
namespace {

// A drift that was not seen for this many steps has ended.
constexpr int64_t pause = 16;

}  // namespace

Drift& Drifts::continued(int64_t step, bool is_collapse) {
  constexpr size_t most_drifts = 16;
  // The start that was found first is the sharpest, and later origins are what the drift led to.
  auto same = std::ranges::find_if(drifts_, [&](const Drift& known) {
    return known.is_collapse() == is_collapse && step - known.until <= pause;
  });
  if (same == drifts_.end()) {
    if (drifts_.size() == most_drifts) {
      const auto slight = std::ranges::find(drifts_, false, &Drift::is_grave);
      drifts_.erase(slight == drifts_.end() ? std::prev(slight) : slight);
    }
    same = drifts_.insert(drifts_.end(), {.since = step});
  }
  same->until = step;
  return *same;
}

void Drifts::add_step(const StepView& view, const Sizes& sizes) {
  const int64_t step = view.step.number;
  routers_.add_step(view);
  if (auto collapse = routers_.collapse()) {
    Drift& drift = continued(step, true);
    drift.since = collapse->since = std::min(drift.since, collapse->since);
    drift.finding = describe_collapse(*collapse);
    drift.is_grave = step - drift.since >= pause;
  }
  // A growth takes longer than this, and looking costs a pass over all tensors.
  constexpr int64_t interval = 2;
  const auto found = step % interval == 0 ? find_growth(sizes) : std::nullopt;
  if (!found) return;
  Drift& drift = continued(step, false);
  const bool is_new = !drift.growth;
  Growth& growth = is_new ? drift.growth.emplace(*found) : *drift.growth;
  if (is_new) drift.since = step - growth.steps;
  growth.steps = step - drift.since;
  const bool is_known =
      growth.track->tensor != nullptr && growth.steps < growth.track->depth_of_past();
  if (!is_new && !(is_known && growth.factor() > drift.factor)) return;
  // An output that starts out small may grow tenfold as it is learnt.
  constexpr double grave_factor = 30;
  drift.factor = growth.factor();
  drift.finding = describe_growth(growth, step);
  drift.is_grave = drift.factor >= grave_factor;
}

const Drift* Drifts::under_way_in(int64_t step) const {
  const Drift* found = nullptr;
  // A router's scores grow as it collapses, and the collapse says more.
  const auto order = [](const Drift& drift) {
    return std::pair(!drift.is_collapse(), drift.since);
  };
  for (const Drift& drift : drifts_) {
    if (drift.since > step + (drift.is_collapse() ? 2 : 0) || step - drift.until > pause) continue;
    if (found == nullptr || order(drift) < order(*found)) found = &drift;
  }
  return found;
}

}  // namespace rankscope::analysis
