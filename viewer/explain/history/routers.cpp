#include "viewer/explain/history/routers.h"

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/explain/history/window.h"

namespace rankscope::analysis {
namespace {

std::optional<double> effective_experts(const WholeTensor& choices) {
  // Enough to tell a collapse, however many ranks there are.
  constexpr double enough = 16384;
  std::map<int64_t, double> loads;
  double total = 0;
  for (const Shard& shard : choices.shards) {
    for (const int64_t expert : shard.first().integers().value_or(std::vector<int64_t>())) {
      if (expert < 0) continue;
      ++loads[expert];
      ++total;
    }
    if (total >= enough) break;
  }
  if (total == 0) return std::nullopt;
  double entropy = 0;
  for (const auto& [expert, load] : loads) entropy -= load / total * std::log(load / total);
  return std::exp(entropy);
}

}  // namespace

void Routers::add_step(const StepView& view) {
  for (const auto& [key, choices] : view.assembly.tensors()) {
    if (key.name != trace::tensor_names::choices || key.call != 0 || key.recompute_pass != 0)
      continue;
    const auto experts = effective_experts(choices);
    if (!experts) continue;
    Router& router = routers_[key.site];
    router.now = *experts;
    const auto fewest = static_cast<double>(whole_columns(choices.placement()));
    const double room = router.usual - fewest;
    const bool narrows = router.steps >= static_cast<int64_t>(Window::length) && room > 0.3 &&
                         router.usual - router.now > std::max(3 * router.noise, room / 8);
    if (!narrows) router.narrowing_since.reset();
    if (narrows && !router.narrowing_since) router.narrowing_since = view.step.number;
    router.collapsed = narrows && router.now - fewest < room / 4;
    // A router that narrows a little and stays so has only specialised.
    constexpr int64_t longest_slide = 100;
    if (router.collapsed || (narrows && view.step.number - *router.narrowing_since < longest_slide))
      continue;
    const double weight = 1 / static_cast<double>(std::min<int64_t>(++router.steps, 16));
    router.usual += weight * (router.now - router.usual);
    router.noise += weight * (std::abs(router.now - router.usual) - router.noise);
  }
}

std::optional<Collapse> Routers::collapse() const {
  std::optional<Collapse> latest;
  for (const auto& [site, router] : routers_) {
    if (router.collapsed && router.narrowing_since &&
        (!latest || *router.narrowing_since > latest->since))
      latest = {site, *router.narrowing_since, router.usual, router.now};
  }
  return latest;
}

}  // namespace rankscope::analysis
