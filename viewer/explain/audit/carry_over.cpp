#include "viewer/explain/audit/carry_over.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/trace/conventions.h"
#include "viewer/explain/audit/linear.h"
#include "viewer/explain/clues.h"

namespace rankscope::analysis {
namespace {

namespace keys = trace::scope_keys;

// Adding up every rank's terms of every weight would double the time of `explain`. These faults
// strike an optimizer or a model, so some weights from all over it show them.
constexpr size_t most_weights = 16;
// Far above the rounding of bf16, and far below the distance between unrelated tensors.
constexpr double nearness = 0.01;

// The reduced gradient is the last step's plus this one's terms, and not the terms alone.
bool keeps_gradient(const Update& update, const Sketch& last) {
  // A kernel that adds into one buffer records no terms, but says what it added to.
  for (const WholeTensor* sum : {update.terms, update.reduced}) {
    if (sum != nullptr &&
        std::ranges::count(sum->earlier_inputs, sum->key.name, &TensorKey::name) > 0)
      return true;
  }
  const WholeTensor* sum = update.reduced != nullptr ? update.reduced : update.received;
  if (!is_measured(update.terms) || !is_measured(sum) || update.terms->is_local() ||
      sum->is_local())
    return false;
  const Sketch terms = sketch_of(*update.terms);
  const Sketch rest = sketch_of(*sum) - terms;
  return squared_norm(last) > 1e-6 * squared_norm(terms) &&
         squared_distance(rest, last) < nearness * squared_norm(last);
}

// m = beta * m + (1 - beta) * g, without its first term.
bool lacks_history(const Update& update, const Sketch& last, const Sketch& moment,
                   const Sketch& gradient) {
  const double beta = update.number(keys::beta1).value_or(0);
  Sketch history = moment;
  // The trainer's factor also undoes the loss scale, which sketches have undone already.
  const auto factor = update.number(keys::grad_factor);
  const double scale = factor ? scale_of(update.gradient()->sample()) : 1;
  history.add(gradient, -(1 - beta) * factor.value_or(1) * scale);
  const double due = beta * beta * squared_norm(last);
  return due > nearness * squared_norm(moment) && squared_norm(history) < nearness * nearness * due;
}

Clue clue_of(const StepView& view, const std::vector<const Update*>& shown, int64_t first) {
  std::vector<std::string> listed;
  listed.reserve(shown.size());
  for (const Update* update : shown) listed.push_back(update->full_name());
  Clue clue{{.kind = Kind::update,
             .confidence = Confidence::likely,
             .place = {.step = first, .phase = Phase::optimizer, .site = "optimizer"}},
            view.causality.time_of(shown.front()->gradient()->first())};
  clue.finding.evidence = {{"weights", listed}};
  listed.resize(std::min(listed.size(), most_details));
  clue.finding.details = {fmt::format("Seen in {}.", fmt::join(listed, ", "))};
  return clue;
}

}  // namespace

std::vector<Clue> CarryOver::add_step(const StepView& view, std::span<const Update> updates) {
  if (view.step.metric(trace::metric_names::skipped) == 1) return {};
  const int64_t step = view.step.number;
  std::vector<const Update*> trained;
  for (const Update& update : updates) {
    // Nothing clears the gradients of a weight that is in no optimizer.
    const bool is_left_out = update.setting(keys::optimizer) == Value(keys::no_optimizer);
    if (update.result != nullptr && !is_left_out && is_measured(update.gradient()))
      trained.push_back(&update);
  }
  std::vector<const Update*> kept;
  std::vector<const Update*> lost;
  for (size_t i = 0; i < trained.size(); i += 1 + trained.size() / most_weights) {
    const Update& update = *trained[i];
    const WholeTensor* moment = update.state_of(trace::tensor_names::first_moment);
    Left now{step, sketch_of(*update.gradient()),
             is_measured(moment) ? sketch_of(*moment) : Sketch()};
    Left& last = left_[update.full_name()];
    if (last.step == step - 1) {
      if (keeps_gradient(update, last.gradient)) kept.push_back(&update);
      if (is_measured(moment) &&
          lacks_history(update, last.first_moment, now.first_moment, now.gradient))
        lost.push_back(&update);
    }
    last = std::move(now);
  }
  kept_gradients_.add(step, !kept.empty());
  lost_state_.add(step, !lost.empty());

  std::vector<Clue> clues;
  // A job may rightly carry a gradient over once, or start an optimizer afresh.
  if (kept_gradients_.length == 2) {
    Finding& finding = clues.emplace_back(clue_of(view, kept, kept_gradients_.first)).finding;
    finding.message = fmt::format(
        "Gradients are never cleared: from step {} on, each holds that of the step before",
        kept_gradients_.first);
    finding.advice =
        "Call zero_grad() after each update, on the optimizer that holds these weights.";
  }
  if (lost_state_.length == 1 || lost_state_.length == 2) {
    const bool always = lost_state_.length == 2;
    Finding& finding = clues.emplace_back(clue_of(view, lost, lost_state_.first)).finding;
    finding.severity = always ? Severity::error : Severity::warning;
    finding.message = fmt::format(
        "The optimizer's state is lost {} step {}: its first moment holds only the latest gradient",
        always ? "in every step from" : "in", lost_state_.first);
    finding.advice =
        "Look for an optimizer that is built again, or whose state is cleared or loaded.";
  }
  return clues;
}

}  // namespace rankscope::analysis
