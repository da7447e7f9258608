#include "viewer/explain/history/drifts.h"

#include <algorithm>

#include "viewer/explain/history/causes.h"

namespace rankscope::analysis {
namespace {

// A drift that was not seen for this many steps has ended.
constexpr int64_t pause = 16;

}  // namespace

void Drifts::add(Drift drift) {
  constexpr size_t most_drifts = 16;
  // The start that was found first is the sharpest, and later origins are what the drift led to.
  const auto same = std::ranges::find_if(drifts_, [&](const Drift& known) {
    return known.is_collapse == drift.is_collapse && drift.until - known.until <= pause;
  });
  if (same == drifts_.end()) {
    if (drifts_.size() == most_drifts) {
      const auto slight = std::ranges::find(drifts_, false, &Drift::is_grave);
      drifts_.erase(slight == drifts_.end() ? std::prev(slight) : slight);
    }
    drifts_.push_back(std::move(drift));
    return;
  }
  same->until = drift.until;
  same->is_grave |= drift.is_grave;
}

void Drifts::add_step(const StepView& view, const Sizes& sizes) {
  const int64_t step = view.step.number;
  routers_.add_step(view);
  if (const auto collapse = routers_.collapse()) {
    add({describe_collapse(*collapse), collapse->since, step, true,
         step - collapse->since >= pause});
  }
  // A growth takes longer than this, and looking costs a pass over all tensors.
  constexpr int64_t interval = 2;
  if (const auto growth = step % interval == 0 ? find_growth(sizes) : std::nullopt) {
    constexpr double grave_factor = 10;
    add({describe_growth(*growth, step), step - growth->steps, step, false,
         growth->factor >= grave_factor});
  }
}

const Drift* Drifts::under_way_in(int64_t step) const {
  const Drift* found = nullptr;
  // A router's scores grow as it collapses, and the collapse says more.
  const auto order = [](const Drift& drift) { return std::pair(!drift.is_collapse, drift.since); };
  for (const Drift& drift : drifts_) {
    if (drift.since > step + (drift.is_collapse ? 2 : 0) || step - drift.until > pause) continue;
    if (found == nullptr || order(drift) < order(*found)) found = &drift;
  }
  return found;
}

}  // namespace rankscope::analysis
