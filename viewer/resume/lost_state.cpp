// Finds optimizer state that did not come back from the checkpoint.
#include <fmt/format.h>

#include "viewer/findings/phrases.h"
#include "viewer/resume/seam.h"

namespace rankscope::resume {
namespace {

using namespace analysis;

// A new loss scaler skips steps until it has found its scale.
constexpr int64_t most_skipped_steps = 32;

// The first step with an update, going from the junction in one direction.
template <typename At>
const Snapshot* find_update(const At& at) {
  for (int64_t steps = 0; steps < most_skipped_steps; ++steps) {
    const Snapshot& snapshot = at(steps);
    if (!snapshot.states.empty()) return &snapshot;
    if (!snapshot.rate && !snapshot.batch) break;
  }
  return nullptr;
}

// A sentence that shows the loss, or nothing.
std::optional<std::string> show_loss(const State& before, const State& now) {
  if (before.update_number >= 1 && now.update_number == 1) {
    return fmt::format("the count of updates starts again at 1, where {:.0f} was due",
                       *before.update_number + 1);
  }
  // What is missing must stand far above the rounding of a 16-bit state.
  const double due = now.moment_decay * before.moment;
  if (now.remembered && due > 0.2 * now.moment && *now.remembered < 0.05 * due)
    return "the first moment holds only this step's gradient";
  // An update adds squares to what it keeps, so the sum cannot fall below that.
  if (now.squares && before.squares && *now.squares < 0.75 * now.squares_decay * *before.squares) {
    return fmt::format("the second moment is {:.2g} times what it was",
                       *now.squares / *before.squares);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> find_lost_state(const Seam& seam) {
  const Snapshot* before = find_update([&](int64_t i) -> auto& { return seam.expected(-1 - i); });
  const Snapshot* now = find_update([&](int64_t i) -> auto& { return seam.actual(i); });
  if (before == nullptr || now == nullptr) return std::nullopt;
  std::optional<Finding> finding;
  int64_t lost = 0;
  for (const auto& [name, state] : now->states) {
    const auto earlier = before->states.find(name);
    if (earlier == before->states.end() || earlier->second.optimizer != state.optimizer) continue;
    const std::optional<std::string> sign = show_loss(earlier->second, state);
    if (!sign || lost++ > 0) continue;
    finding = seam.fault(Kind::update, state.place, "lost-state", "without the optimizer's state");
    finding->details = {fmt::format("For {}, {}.", name, *sign)};
  }
  if (!finding) return std::nullopt;
  if (lost == std::ssize(now->states)) {
    finding->place.site = "optimizer";
    finding->place.tensor.clear();
  } else {
    finding->message +=
        fmt::format(" for {} of {}", lost, counted(std::ssize(now->states), "weight"));
  }
  finding->evidence.emplace_back("weights", lost);
  finding->advice =
      "Save the optimizer's state with the weights, and load it on every rank after the optimizer "
      "is built.";
  return finding;
}

}  // namespace rankscope::resume
