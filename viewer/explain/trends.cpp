#include "viewer/explain/trends.h"

#include <algorithm>

namespace rankscope::analysis {

constexpr size_t trend_steps = 6;

void Trends::add(const StepView& view) {
  for (const auto& [key, tensor] : view.assembly.tensors()) {
    double peak = 0;
    for (const Shard& shard : tensor.shards)
      peak = std::max(peak, peak_of(shard.first().fingerprint()));
    std::deque<Point>& points = points_[key];
    points.push_back({view.step.number, peak});
    if (points.size() > trend_steps) points.pop_front();
  }
}

std::deque<Trends::Point> Trends::of(const TensorKey& key) const {
  const auto at = points_.find(key);
  return at == points_.end() ? std::deque<Point>() : at->second;
}

}  // namespace rankscope::analysis
