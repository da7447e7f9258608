#include "viewer/explain/loss_scaler.h"

#include <fmt/format.h>

#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

// An overflow makes Inf. That turns into NaN within the same operation only if a product of its
// inputs can leave fp16's range.
bool could_be_overflow(const Clue& clue) {
  return is_error(clue) && clue.finding.kind == Kind::non_finite &&
         clue.finding.place.phase >= Phase::backward &&
         (!clue.nan_input_peak || std::pow(*clue.nan_input_peak, 2) > largest_of(trace::DTYPE_F16));
}

}  // namespace

// Below 1, a scale no longer saves small gradients, and large ones overflow without it.
bool LossScaler::has_collapsed(std::optional<double> scale) const {
  // More than the halvings from the highest scale in use, 2^32, down to 1.
  constexpr int64_t most_skips = 40;
  return streak_ > most_skips || (scale && *scale <= 1 && highest_scale_ >= 16);
}

void LossScaler::describe_collapse(std::optional<double> scale, Finding& overflow) const {
  const int64_t since = skipped_.back() - streak_ + 1;
  overflow.place.step = since;
  overflow.message =
      fmt::format("The loss scale has collapsed{}, and no step has been applied since step {}. {}",
                  scale ? fmt::format(" from {:g} to {:g}", highest_scale_, *scale) : "", since,
                  overflow.message);
  overflow.details.emplace_back("No scale helps, so this is more than an overflow of fp16.");
  overflow.evidence.emplace_back("skipped_since", since);
  if (scale) overflow.evidence.emplace_back("loss_scale", *scale);
}

void LossScaler::excuse_overflows(const StepView& view, std::vector<Clue>& clues) {
  if (view.step.number < 0) return;
  last_overflow_.reset();
  const auto scale = view.step.metric(trace::metric_names::loss_scale);
  highest_scale_ = std::max(highest_scale_, scale.value_or(0));
  const bool skipped = view.step.metric(trace::metric_names::skipped) == 1;
  if (skipped && view.part() == 0) {
    skipped_.push_back(view.step.number);
    ++streak_;
  }
  const auto first = std::ranges::find_if(clues, could_be_overflow);
  // At its lowest scale, a scaler may give up instead of skipping.
  if (first != clues.end() && streak_ > 0 && has_collapsed(scale))
    return describe_collapse(scale, first->finding);
  if (!skipped) streak_ = 0;
  if (!skipped || first == clues.end()) return;
  last_overflow_ = first->finding;
  if (first_overflow_.empty()) first_overflow_ = describe(first->finding.place);
  std::erase_if(clues, could_be_overflow);
}

void LossScaler::explain_failure(Ending& ending) const {
  if (!last_overflow_ || !ending.failure || ending.failure->confidence != Confidence::unknown)
    return;
  ending.failure = last_overflow_;
  ending.failure->details.emplace_back(
      "The loss scaler skipped this step, and then the run gave up.");
}

void LossScaler::report(const Run& run, std::vector<Finding>& findings,
                        std::vector<Finding>& gaps) const {
  if (skipped_.empty()) return;
  findings.push_back(
      {.kind = Kind::non_finite,
       .severity = Severity::note,
       .message = fmt::format("The loss scaler skipped {} because gradients overflowed",
                              numbered("step", skipped_)),
       .details = {fmt::format("The first was in {}. That is how a dynamic scale is found.",
                               first_overflow_)},
       .evidence = {{"skipped_steps", skipped_}}});
  if (skipped_.size() != run.steps().size() || !last_overflow_) return;
  Finding& gap = gaps.emplace_back(*last_overflow_);
  gap.severity = Severity::warning;
  gap.unjudged = {Unjudged::steps, skipped_};
  gap.message.insert(
      0, "No step was applied, so this may be more than a loss scale that is too high: ");
}

}  // namespace rankscope::analysis
