#include "viewer/diff/noise/step_judge.h"

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/producers.h"
#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// Whether some piece is not finite, or has an element above `limit`.
bool exceeds(const WholeTensor* tensor, double limit = HUGE_VAL) {
  return tensor != nullptr && std::ranges::any_of(tensor->copies(), [&](const Event& piece) {
           return count_non_finite(piece.tensor()) > 0 || peak_of(piece.fingerprint()) > limit;
         });
}

bool is_of_routed_rows(const WholeTensor& gradient, const Assembly& assembly) {
  return role_of(gradient) == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
         std::ranges::any_of(gradient.inputs,
                             [&](const TensorKey& key) { return is_routed(*assembly.find(key)); });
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
      (exceeds(&tensor) && (judge_.worst_input(tensor).error > most_hidden_error ||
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
  const Errors inputs = judge_.worst_input(tensor);
  // Where the choices were dictated, the router's own must be right too, but moved no token.
  const bool unused = tensor.key.name == trace::tensor_names::own_choices;
  Routing apart(false);
  Routing& routing = unused ? apart : routing_;
  auto flips = routing.examine(comparison, pair_.measure(pair_.b.assembly.find(margin_key), false),
                               {.input_error = inputs.error,
                                .upstream_error = inputs.upstream_error,
                                .upstream_token_error = inputs.upstream_token_error,
                                .drifted = inputs.weight_error > 0},
                               largest_possible_score(*comparison.a, pair_.a.assembly));
  if (!flips) return nullptr;
  misrouting = std::move(flips->misrouting);
  if (unused) return &judge_.excuse(tensor.key, 0);
  if (tensor.key.recompute_pass == 0) flipped_tokens_ += flips->flipped;
  const double share = static_cast<double>(flips->flipped) / static_cast<double>(flips->tokens);
  flipped_shares_[{tensor.key.site, tensor.key.recompute_pass}] = share;
  // A flipped token's rows are replaced by unrelated ones, each at a squared distance of 2.
  return &judge_.excuse(tensor.key, std::sqrt(2 * share));
}

// For an activation, that of its own router. In the gradient of an expert's or a router's weight, a
// flipped token may weigh as much as several others.
double StepJudge::flipped_share(const WholeTensor& tensor) const {
  if (!routing_.any_flip() || role_of(tensor) != trace::TENSOR_ROLE_PARAMETER_GRADIENT) {
    const auto own = flipped_shares_.find({tensor.key.site, tensor.key.recompute_pass});
    return own == flipped_shares_.end() ? 0 : own->second;
  }
  // Among modules, the experts are sites beside their router.
  const auto is_beside = [&](const auto& router) {
    return tensor.key.site.starts_with(prefix_of_siblings(router.first.first));
  };
  if (pair_.hooked ? std::ranges::none_of(flipped_shares_, is_beside)
                   : !is_of_routed_rows(tensor, pair_.b.assembly))
    return 0;
  double share = 0;
  for (const auto& [router, own] : flipped_shares_) share = std::max(share, own);
  return share + flips_in_a_sum / std::max(summed_tokens(tensor, pair_.b.assembly), 1.0);
}

// An expert that the router gives next to no weight has a tiny gradient, but its error comes from
// the same rows as that of the busiest one.
double StepJudge::neglect_of(const WholeTensor& gradient) {
  const Assembly& assembly = pair_.a.assembly;
  if (pair_.hooked || !is_of_routed_rows(gradient, assembly)) return 1;
  const auto [largest, is_new] = largest_gradients_.try_emplace(gradient.key.site, 0);
  for (auto other = assembly.tensors().lower_bound({gradient.key.phase, gradient.key.site});
       is_new && other != assembly.tensors().end() && other->first.site == gradient.key.site;
       ++other) {
    if (role_of(other->second) == trace::TENSOR_ROLE_PARAMETER_GRADIENT)
      largest->second = std::max(largest->second, root_mean_square(other->second));
  }
  const double size = root_mean_square(gradient);
  return size > 0 ? largest->second / size : 1;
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
  }
  // Profiles are slow, but tell which columns flipped gates have spared and, without row
  // projections, which tokens a router's flips have.
  const bool gated = has_passed_gates(*comparison.a, pair_.a.assembly);
  const bool needs_profiles = gated || (routing_.any_flip() && is_activation(tensor) &&
                                        tensor.sample().fingerprint().row_projections().empty());
  const auto profiled = needs_profiles ? pair_.measure(&tensor, true) : std::nullopt;
  const auto unseen = unseen_.find(layout_free(tensor.key));
  return judge_.judge(
      profiled ? *profiled : comparison,
      {.limit = limit,
       .nudged_error = pair_.nudged_error(*comparison.a),
       .magnification =
           std::max(magnification_of(comparison, pair_.a.assembly), neglect_of(*comparison.a)),
       .coarse_terms = std::max(coarsely_summed_tokens(*comparison.a, pair_.a.assembly),
                                coarsely_summed_tokens(tensor, pair_.b.assembly)),
       .flipped_share = flipped_share(tensor),
       .unseen_epsilon = unseen == unseen_.end() ? 0 : unseen->second,
       .copies = is_after_update(tensor) && may_hold_copies(tensor),
       .axes_are_guessed = pair_.axes_are_guessed,
       .attention = class_of(tensor, pair_.b.assembly) == trace::OPERATION_CLASS_ATTENTION,
       .gated = gated,
       .key_bias = may_be_key_bias(tensor, pair_.b.assembly),
       .looked_up = is_looked_up(*comparison.a, pair_.a.assembly),
       .routing = &routing_});
}

}  // namespace rankscope::analysis
