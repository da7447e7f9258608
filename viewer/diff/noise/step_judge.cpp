#include "viewer/diff/noise/step_judge.h"

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/measure/factors.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/producers.h"
#include "viewer/model/events.h"
#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// A router's choices, or rows that it sent to experts.
bool is_routed(const WholeTensor& tensor) {
  return role_of(tensor) == trace::TENSOR_ROLE_CHOICE ||
         std::ranges::any_of(tensor.shards, [](const Shard& shard) {
           const trace::Placement& placement = shard.first().placement();
           if (!has_tokens(placement)) return false;
           const std::vector<int64_t> keys = row_keys(placement);
           return !keys.empty() && Token::from_key(std::max<int64_t>(keys.front(), 0)).copy > 0;
         });
}

// Whether some piece is not finite, or has an element above `limit`.
bool exceeds(const WholeTensor* tensor, double limit = HUGE_VAL) {
  return tensor != nullptr && std::ranges::any_of(tensor->copies(), [&](const Event& piece) {
           return count_non_finite(piece.tensor()) > 0 || peak_of(piece.fingerprint()) > limit;
         });
}

}  // namespace

StepJudge::StepJudge(const StepPair& pair, const Overrides& overrides, Judge& judge)
    : pair_(pair),
      overrides_(overrides),
      judge_(judge),
      skipped_(pair.a.step.metric(trace::metric_names::skipped) == 1 ||
               pair.b.step.metric(trace::metric_names::skipped) == 1) {}

bool StepJudge::discard_if_overflowed(const WholeTensor& tensor) {
  if (!skipped_ || tensor.key.phase < Phase::backward) return false;
  const WholeTensor* reference = counterpart(pair_.a.assembly, tensor.key);
  // b alone may overflow if the reference is within 8 times of it, or has drifted too far to tell.
  const bool overflowed =
      tensor.key.phase == Phase::optimizer ||
      std::ranges::any_of(tensor.inputs,
                          [&](const auto& key) { return overflowed_.contains(key); }) ||
      exceeds(reference) ||
      (exceeds(&tensor) && (judge_.is_past_drift_limit(tensor) ||
                            exceeds(reference, largest_of(trace::DTYPE_F16) / 8)));
  if (overflowed) overflowed_.insert(tensor.key);
  return overflowed;
}

// Null if the traces lack the margins or the values that tell flips from bugs.
const Judgement* StepJudge::judge_choices(const Comparison& comparison,
                                          std::optional<Misrouting>& misrouting) {
  const WholeTensor& tensor = *comparison.b;
  TensorKey margin_key = tensor.key;
  margin_key.name = trace::tensor_names::margin;
  // A score moves by at most e times the largest possible score. With drift, e lies in few tokens,
  // whose own error is taken as 4 e.
  const double score_error = judge_.is_past_drift_limit(tensor)
                                 ? HUGE_VAL
                                 : judge_.worst_input(tensor).error *
                                       largest_possible_score(*comparison.a, pair_.a.assembly) *
                                       (judge_.drifted() ? 4 : 1);
  auto flips = routing_.examine(comparison, pair_.measure(pair_.b.assembly.find(margin_key), false),
                                score_error);
  if (!flips) return nullptr;
  misrouting = std::move(flips->misrouting);
  if (tensor.key.recompute_pass == 0) flipped_tokens_ += flips->flipped;
  // A flipped token's rows are replaced by unrelated ones, each at a squared distance of 2.
  const double error =
      std::sqrt(2.0 * static_cast<double>(flips->flipped) / static_cast<double>(flips->tokens));
  flip_errors_[{tensor.key.site, tensor.key.recompute_pass}] = error;
  return &judge_.excuse(tensor.key, error);
}

// One flip can be most of the gradient of a router, or of an expert that got few tokens. So such
// gradients pass one by one, and are added up for `screen_excused_gradients`.
bool StepJudge::excuse_if_flipped(const Comparison& gradient) {
  const WholeTensor& tensor = *gradient.b;
  if (!routing_.any_flip() || role_of(tensor) != trace::TENSOR_ROLE_PARAMETER_GRADIENT)
    return false;
  bool follows = !pair_.hooked && std::ranges::any_of(tensor.inputs, [&](const TensorKey& key) {
    return is_routed(*pair_.b.assembly.find(key));
  });
  std::string site = tensor.key.site;
  double input_error = judge_.worst_input(tensor).error;
  // Among modules, each expert is a site of its own beside its router, and their parent is the
  // site.
  for (const auto& [router, error] : flip_errors_) {
    const std::string_view parent = prefix_of_siblings(router.first);
    if (!pair_.hooked || !tensor.key.site.starts_with(parent)) continue;
    follows = true;
    site = parent.empty() ? router.first : parent.substr(0, parent.size() - 1);
    input_error = std::max(input_error, error);
  }
  if (follows && !judge_.is_past_drift_limit(tensor) &&
      tensor.key.reduction != trace::REDUCTION_AFTER) {
    ExcusedGradients& sums = excused_[site];
    sums.squared_error += std::pow(gradient.error * gradient.norm, 2);
    sums.squared_norm += std::pow(gradient.norm, 2);
    sums.input_error = std::max(sums.input_error, input_error);
  }
  return follows;
}

const Judgement& StepJudge::judge(const Comparison& comparison,
                                  std::optional<Misrouting>& misrouting) {
  const WholeTensor& tensor = *comparison.b;
  const auto limit = overrides_.limit_for(tensor.key.site, tensor.key.name);
  if (!limit && !judge_.circumstances().exact && comparison.odd_replicas.empty() &&
      !comparison.non_finite_differs()) {
    if (role_of(tensor) == trace::TENSOR_ROLE_CHOICE && !comparison.identical()) {
      if (const Judgement* choices = judge_choices(comparison, misrouting)) return *choices;
    }
    // A margin is a small difference of two scores, recorded only to judge the choices by.
    if (tensor.key.name == trace::tensor_names::margin) return judge_.excuse(tensor.key, 0);
    if (excuse_if_flipped(comparison)) return judge_.excuse(tensor.key, comparison.error);
  }
  // Gates, uniform factors and unflipped tokens need the profiles, which are slow to add up.
  const bool gated = has_passed_gates(*comparison.a, pair_.a.assembly);
  const bool uneven = judge_.drifted()
                          ? may_have_uniform_factor(comparison, gross_factor)
                          : routing_.any_flip() || may_have_uniform_factor(comparison, 0);
  const auto profiled =
      gated || (is_activation(tensor) && uneven) ? pair_.measure(&tensor, true) : std::nullopt;
  const auto flips = flip_errors_.find({tensor.key.site, tensor.key.recompute_pass});
  return judge_.judge(
      profiled ? *profiled : comparison,
      {.limit = limit,
       .noise = pair_.nudged_error(*comparison.a),
       .flip_error = flips == flip_errors_.end() ? 0 : flips->second,
       .conditioning = conditioning_of(comparison, pair_.a.assembly),
       .attention = class_of(tensor, pair_.b.assembly) == trace::OPERATION_CLASS_ATTENTION,
       .gated = gated,
       .dominant_token = has_dominant_token(tensor),
       .key_bias = may_be_key_bias(tensor, pair_.b.assembly),
       .routing = &routing_});
}

void StepJudge::screen(const Comparison& comparison, const Judgement& judgement) {
  const WholeTensor& tensor = *comparison.b;
  const Place place = place_of(tensor.key, pair_.b.step.number);
  if (judgement.beyond_drift)
    suspect({Suspicion::beyond_drift, place, judgement.error, judgement.input_error});
  if (const auto& errors = judgement.beyond_flips) {
    Place origin = origin_of(tensor.first());
    origin.microbatch.reset();
    suspect({Suspicion::beyond_flips, std::move(origin), errors->first, errors->second});
  }
  // After a flip, `Routing` looks at single tokens instead.
  if (!is_activation(tensor) || judge_.drifted() || routing_.any_flip()) return;
  const auto outlier = find_outlier_token(comparison, worst_token_error_);
  if (!outlier || overrides_.limit_for(tensor.key.site, tensor.key.name)) return;
  // These put their ordinary rounding on single tokens.
  if (class_of(tensor, pair_.b.assembly) == trace::OPERATION_CLASS_ATTENTION ||
      has_dominant_token(*comparison.a) || has_passed_gates(*comparison.a, pair_.a.assembly))
    return;
  suspect({Suspicion::outlier_token, place, outlier->error, outlier->earlier_error, outlier->key});
}

// Flips leave a site's gradients, taken together, within twice the error of its inputs.
void StepJudge::screen_excused_gradients() {
  for (const auto& [site, sums] : excused_) {
    const double error = std::sqrt(sums.squared_error / sums.squared_norm);
    if (sums.squared_norm > 0 && is_sudden(error, 0.1, sums.input_error, 2.5)) {
      suspect({Suspicion::expert_gradients, place_of({Phase::backward, site}, pair_.b.step.number),
               error, sums.input_error});
    }
  }
}

}  // namespace rankscope::analysis
