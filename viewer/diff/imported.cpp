#include <fmt/format.h>

#include "formats/trace/origin.h"
#include "viewer/diff/describe/actions.h"
#include "viewer/diff/diff.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {

std::optional<Finding> compare_imported(const Run& a, const Run& b) {
  if (trace::origin_of(a.header()) != trace::profiler_origin ||
      trace::origin_of(b.header()) != trace::profiler_origin)
    return std::nullopt;
  const bool single = a.ranks().size() == 1 && b.ranks().size() == 1;
  int64_t compared = 0;
  for (size_t i = 0; i < std::min(a.steps().size(), b.steps().size()); ++i) {
    const Step first = load_step(a, a.steps()[i]);
    const Step second = load_step(b, b.steps()[i]);
    for (const RankStep& rank_step : second.rank_steps) {
      const RankStep* reference =
          single ? first.rank_steps.data() : first.rank_step_of(rank_step.rank());
      if (reference == nullptr) continue;
      ActionComparison actions = compare_actions(*reference, rank_step, {.same_rank = true});
      compared += actions.compared;
      if (!actions.difference) continue;
      actions.difference->severity = Severity::warning;
      actions.difference->details.push_back(
          fmt::format("Before that, {} agreed.", counted(compared, "action")));
      return std::move(actions.difference);
    }
  }
  if (compared == 0) return std::nullopt;
  return config_note(
      fmt::format("Operations, kernels and collectives agree in {}", counted(compared, "action")),
      "`rankscope profile A B` compares their times.");
}

}  // namespace rankscope::analysis
