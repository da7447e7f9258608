#include "viewer/explain/audit/buffers.h"

#include <fmt/format.h>

#include "viewer/explain/clues.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {

std::optional<Clue> FiniteBuffers::add_step(const StepView& view) {
  for (const auto& [key, buffer] : view.assembly.tensors()) {
    if (role_of(buffer) != trace::TENSOR_ROLE_BUFFER) continue;
    const bool is_new = seen_.emplace(key.site, key.name).second;
    std::vector<Event> spoilt;
    for (const Event& copy : buffer.copies()) {
      // A cached mask gains -Inf as it grows.
      if (copy.fingerprint().nan_count() + copy.fingerprint().positive_inf_count() == 0) continue;
      std::tuple name(key.site, key.name, copy.rank());
      if (is_new) exempt_.insert(name);
      if (!exempt_.contains(name)) spoilt.push_back(copy);
    }
    if (spoilt.empty()) continue;
    Clue clue = clue_at(view, spoilt, Kind::non_finite);
    Finding& finding = clue.finding;
    finding.confidence = Confidence::likely;
    finding.place.phase = Phase::forward;
    finding.message = fmt::format("The buffer {} of {} became {} on {}", key.name, key.site,
                                  spoilt.front().fingerprint().nan_count() > 0 ? "NaN" : "Inf",
                                  who(view, finding.ranks));
    finding.advice =
        "Training may go on, but evaluation and checkpoints use it. Look for huge values in that "
        "module's input in this step.";
    return clue;
  }
  return std::nullopt;
}

}  // namespace rankscope::analysis
