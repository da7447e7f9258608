#include "viewer/diff/noise/judge.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <utility>

#include "formats/trace/values.h"
#include "viewer/diff/measure/factors.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/gates.h"
#include "viewer/diff/noise/makers.h"

namespace rankscope::analysis {
namespace {

// How many times an operation may magnify the relative error of its worst input.
constexpr double gain = 6;
// The same where unrecorded operations lie between two tensors.
constexpr double sparse_gain = 20;
// The same for the worst error further upstream.
constexpr double upstream_gain = 2;
// Once the weights differ, errors are no longer spread evenly, and single tokens can dominate.
constexpr double drift_gain = 4;
// How much an operation's magnification may grow from one step to the next.
constexpr double growth = 4;
// However ill-conditioned an operation is, unrelated values, at 1.4, must still show.
constexpr double most_magnified = 0.6;
constexpr double resumed_drift = 0.1;
// Not even runs that have parted make this of inputs that still agree.
constexpr double absurd_error = 1000;
// In drifted runs magnification has a long tail, first in the backward pass. There a distance must
// be this many times the usual limit, and a factor this many times what it leaves unexplained.
constexpr double wild_gain = 32;
constexpr double wild_purity = 6;
// Short of that, an error is in doubt at these multiples of the usual limit and of the worst so
// far.
constexpr double sudden_gain = 3;
constexpr double sudden_rise = 10;
// Arithmetic is fp32 whatever the storage. In its epsilons, before the reduction's share.
constexpr double arithmetic_roundings = 64;
// A rerun with nudged inputs comes within about 2.3 times of the true noise.
constexpr double noise_margin = 6;

bool is_discrete(const trace::Tensor& tensor) {
  return trace::is_integer(tensor.dtype()) || tensor.role() == trace::TENSOR_ROLE_DATA;
}

// Healthy layouts of a dense model differ by up to 2 epsilons in bf16, and by 1e-6 in fp32.
constexpr double unseen_epsilons = 4;
constexpr double least_unseen_error = 1e-5;

Sketch reference_sketch(const Comparison& comparison) {
  Sketch sum;
  for (const Part& part : comparison.parts) sum.add(part.a.sketch);
  return sum;
}

double rounding_of(const Comparison& comparison, const Judgement& inputs) {
  const auto terms = static_cast<double>(
      std::max(reduction_length_of(*comparison.b), reduction_length_of(*comparison.a)));
  return inputs.epsilon + FLT_EPSILON * (arithmetic_roundings + std::sqrt(terms));
}

// Nothing averages out in a gradient that one token carries. In 16 bits, to allow for that costs
// too much sensitivity until the errors show that the pass has been magnifying.
bool may_magnify_a_token(const Judgement& inputs, const Hints& hints) {
  constexpr double magnified_error = 0.02;
  return hints.dominant_token && (inputs.epsilon <= FLT_EPSILON || inputs.error > magnified_error);
}

// Drift and flips can hide any distance, but do not make a large factor in one operation.
bool is_gross_factor(const Comparison& comparison, const Judgement& result, const Judgement& inputs,
                     const Hints& hints) {
  if (!result.drifted || hints.limit || !is_activation(*comparison.b)) return false;
  if (result.factor > std::max({blinding_error, sudden_rise * inputs.error * hints.conditioning,
                                gain * inputs.factor}))
    return true;
  // Drifted weights make factors too, but in the forward pass or from inputs that are far off.
  return comparison.b->key.phase == Phase::backward && inputs.error < 1.0 / 3 &&
         result.apparent_factor > sudden_gain * inputs.apparent_factor * hints.conditioning &&
         even_factor(comparison) > gross_factor;
}

void take_worst(Judgement& worst, const Judgement& other) {
  worst.error = std::max(worst.error, other.error);
  worst.upstream_error = std::max(worst.upstream_error, other.upstream_error);
  worst.steady_error = std::max(worst.steady_error, other.steady_error);
  worst.steady_upstream_error = std::max(worst.steady_upstream_error, other.steady_upstream_error);
  worst.factor = std::max(worst.factor, other.factor);
  worst.apparent_factor = std::max(worst.apparent_factor, other.apparent_factor);
  worst.epsilon = std::max(worst.epsilon, other.epsilon);
}

}  // namespace

void Judge::begin_step(const Circumstances& circumstances) {
  circumstances_ = circumstances;
  previous_ = std::exchange(current_, {});
  previous_worst_errors_ = std::exchange(worst_errors_, {});
  drifted_before_ = std::exchange(drifted_, weights_differ_);
}

Judgement Judge::worst_input(const WholeTensor& tensor) const {
  Judgement worst;
  bool unknown = tensor.inputs_guessed || circumstances_.sparse;
  const auto add = [&](const auto& keys, const std::map<TensorKey, Judgement>& judged) {
    for (const TensorKey& key : keys) {
      if (const auto input = judged.find(key); input != judged.end()) {
        take_worst(worst, input->second);
      } else {
        unknown = true;
      }
    }
  };
  add(tensor.inputs, current_);
  add(tensor.earlier_inputs, previous_);
  if (unknown) take_worst(worst, worst_so_far_);
  return worst;
}

// Once the weights have drifted, an error as large as one that the last step had anywhere proves
// nothing.
double Judge::drift_seen(const WholeTensor& tensor) const {
  return drifted_ ? previous_worst_errors_[tensor.key.phase >= Phase::backward ? 1 : 0] : 0;
}

bool Judge::is_wild(const WholeTensor& tensor) const {
  return drifted_ && (tensor.key.phase == Phase::backward ||
                      (tensor.key.phase == Phase::forward && drifted_before_));
}

bool Judge::has_parted(const WholeTensor& tensor) const {
  const size_t pass = tensor.key.phase >= Phase::backward ? 1 : 0;
  return drifted_ && std::max(previous_worst_errors_[pass], worst_errors_[pass]) > blinding_error;
}

double Judge::factor_allowance(const WholeTensor& tensor, const Judgement& inputs,
                               const Hints& hints) const {
  // Flips and drift fall on a few tokens, and one token can dominate a gradient. The noise of one
  // token is a factor.
  double share = tensor.sample().role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT ? 2 : 0.5;
  if (hints.routing->any_flip() || drifted_ || may_magnify_a_token(inputs, hints)) share = 3;
  double from_noise = inputs.error * std::max(share, hints.conditioning * (drifted_ ? 3 : 0.5));
  // Factors are measured against b, so an error of e that has shrunk b looks like e / (1 - e).
  if (!drifted_ && !hints.routing->any_flip()) from_noise /= 1 - std::min(inputs.error, 0.9);
  // What has cancelled to nothing but rounding can be any multiple of the other run's rounding.
  double from_rounding = inputs.epsilon * (circumstances_.hooked ? hints.conditioning : 1);
  // Each token of an activation is rounded apart, so together they make a factor only of the
  // rounding's square.
  if (tensor.sample().role() != trace::TENSOR_ROLE_PARAMETER_GRADIENT)
    from_rounding = std::max(inputs.epsilon, from_rounding * std::min(from_rounding, 1.0));
  return std::max({from_rounding, from_noise, 2 * drift_seen(tensor)}) +
         FLT_EPSILON * arithmetic_roundings + gain * inputs.factor;
}

// Adam acts like a sign. A gradient error of e flips about e of the signs, each by the whole step,
// and the moments remember it.
double Judge::update_allowance(const WholeTensor& tensor, double gradient_error) {
  double& remembered = moment_errors_[tensor.key];
  remembered = std::max({remembered, gradient_error, double{FLT_EPSILON}});
  // In a small tensor, a few flips are already a large share.
  const trace::Placement& placement = tensor.sample().placement();
  const double few_flips = 4 / std::sqrt(static_cast<double>(whole_rows(placement)) *
                                         static_cast<double>(whole_columns(placement)));
  return gain * std::max(remembered, std::sqrt(remembered)) + few_flips;
}

// The reference's update is the difference of its weights' sketches.
double Judge::stepped_weight_allowance(const Comparison& comparison) {
  const WholeTensor& tensor = *comparison.b;
  const auto before = weights_.find({tensor.key.site, tensor.key.name});
  if (before == weights_.end() || comparison.norm == 0)
    return std::numeric_limits<double>::infinity();
  const auto& [sketch, error] = before->second;
  double gradient_error = 0;
  bool coarse = false;
  for (const auto side : {trace::REDUCTION_BEFORE, trace::REDUCTION_AFTER}) {
    for (const Phase phase : {Phase::backward, Phase::optimizer}) {
      const auto gradient =
          current_.find({phase, tensor.key.site, tensor.key.name + ".grad", 0, 0, side});
      if (gradient == current_.end()) continue;
      gradient_error = gradient->second.error;
      coarse = coarse || gradient->second.epsilon > FLT_EPSILON;
    }
  }
  const double step = std::sqrt(squared_norm(reference_sketch(comparison) - sketch));
  // The gradient of the keys' bias is nothing but rounding. In 16 bits that is beyond Adam's
  // epsilon, so a third of a fused bias can take its steps at random.
  const double at_random = coarse && may_hold_key_bias(tensor) ? std::sqrt(2.0 / 3) : 0;
  return (2 * error * std::sqrt(squared_norm(sketch)) +
          step * (update_allowance(tensor, gradient_error) + at_random)) /
         comparison.norm;
}

double Judge::usual_error(const Comparison& comparison, const Judgement& inputs) const {
  const double rounding = rounding_of(comparison, inputs);
  const bool sparse = circumstances_.sparse || comparison.b->inputs_guessed;
  return comparison.cancellation *
         (sparse ? sparse_gain * (inputs.error + rounding / 4) : gain * inputs.error + rounding);
}

bool Judge::is_sudden(const Comparison& comparison, const Judgement& inputs,
                      const Hints& hints) const {
  return is_wild(*comparison.b) && !hints.noise && !hints.limit && !hints.gated &&
         comparison.error > sudden_gain * usual_error(comparison, inputs) * hints.conditioning &&
         comparison.error > sudden_rise * std::max(previous_worst_errors_[1], worst_errors_[1]);
}

// Flips widen every later limit, so the tokens that kept their experts are judged again by
// themselves.
void Judge::judge_beside_flips(const Comparison& comparison, const Judgement& inputs,
                               const Hints& hints, Judgement& result) const {
  const WholeTensor& tensor = *comparison.b;
  const bool flips = hints.routing->any_flip() && !drifted_;
  const auto measured = flips ? hints.routing->error_beside_flips(comparison) : std::nullopt;
  result.steady_error =
      measured.value_or(flips ? std::min(result.error, inputs.steady_error) : result.error);
  const bool activation = tensor.sample().role() == trace::TENSOR_ROLE_ACTIVATION;
  result.steady_upstream_error =
      std::max(inputs.steady_upstream_error, activation ? result.steady_error : 0);
  if (!flips || result.symptom != Symptom::none || hints.limit || hints.noise || hints.gated)
    return;
  const double upstream = upstream_gain * inputs.steady_upstream_error;
  if (is_activation(tensor) &&
      result.error > std::max(usual_error(comparison, inputs) * hints.conditioning, upstream)) {
    result.beyond_flips = {result.error, inputs.error};
  }
  Judgement steady = inputs;
  steady.error = inputs.steady_error;
  // Attention passes the error of a flipped token on to others.
  const bool mixes = holds_attention(tensor) || circumstances_.hooked || circumstances_.sparse ||
                     tensor.inputs_guessed;
  const double own = std::max(usual_error(comparison, steady), mixes ? 3 * inputs.error : 0);
  if (measured > std::max(own * hints.conditioning, upstream))
    result.beyond_flips = {*measured, steady.error};
}

double Judge::allowance(const Comparison& comparison, const Judgement& inputs, const Hints& hints) {
  const WholeTensor& tensor = *comparison.b;
  const trace::TensorRole role = tensor.sample().role();
  if (circumstances_.hooked && role == trace::TENSOR_ROLE_PARAMETER &&
      tensor.key.phase == Phase::optimizer) {
    return inputs.epsilon + 8 * FLT_EPSILON + stepped_weight_allowance(comparison);
  }
  if (role == trace::TENSOR_ROLE_PARAMETER && tensor.inputs.empty() &&
      tensor.earlier_inputs.empty()) {
    if (circumstances_.first_step) return inputs.epsilon;
    // Without the step before, nothing says how far the weights may have drifted. A checkpoint that
    // was loaded wrongly is still much further off.
    return circumstances_.resumed ? resumed_drift : std::numeric_limits<double>::infinity();
  }
  const double rounding = rounding_of(comparison, inputs);
  if (role == trace::TENSOR_ROLE_UPDATE) return rounding + update_allowance(tensor, inputs.error);
  const double usual = usual_error(comparison, inputs);
  const double gates =
      hints.gated ? std::min(gate_allowance(comparison, inputs.error, usual * hints.conditioning),
                             most_magnified)
                  : 0;
  if (hints.noise) return std::max({usual, gates, noise_margin * *hints.noise});
  // A few huge rows can dominate an input's norm, and hide the error that its other rows have
  // already shown upstream.
  double magnified = std::max(usual * hints.conditioning, upstream_gain * inputs.upstream_error);
  if (drifted_ || may_magnify_a_token(inputs, hints))
    magnified = std::max(magnified, usual * drift_gain);
  const double wild =
      is_wild(tensor)
          ? std::max(std::min(wild_gain * usual * hints.conditioning, 2.0), 10 * drift_seen(tensor))
          : 0;
  // Conditioning changes gradually as a model trains, whereas a bug sets in at once.
  if (const auto before = previous_.find(tensor.key); before != previous_.end()) {
    const double magnification = before->second.error / (before->second.input_error + rounding);
    magnified = std::max(magnified, growth * magnification * (inputs.error + rounding));
  }
  // The last is for a result that cancels to nothing but rounding.
  return std::max({usual, std::min(magnified, most_magnified), 3 * drift_seen(tensor), wild, gates,
                   hints.conditioning * rounding});
}

const Judgement& Judge::judge(const Comparison& comparison, const Hints& hints) {
  const std::optional<double>& limit = hints.limit;
  const WholeTensor& tensor = *comparison.b;
  const trace::TensorRole role = tensor.sample().role();
  const double own_epsilon =
      std::max(epsilon_of(tensor.sample().dtype()), epsilon_of(comparison.a->sample().dtype()));
  Judgement inputs = worst_input(tensor);
  inputs.error = std::max(inputs.error, hints.flip_error);
  // Weights and updates are as precise as their own dtype, whatever made the gradients.
  const bool state = role == trace::TENSOR_ROLE_PARAMETER || role == trace::TENSOR_ROLE_UPDATE;
  inputs.epsilon = state ? own_epsilon : std::max(inputs.epsilon, own_epsilon);

  Judgement result{
      .error = comparison.error,
      .input_error = inputs.error,
      .upstream_error = std::max(inputs.upstream_error,
                                 role == trace::TENSOR_ROLE_ACTIVATION ? comparison.error : 0),
      .factor = certain_factor(comparison, is_wild(tensor) ? wild_purity : 0),
      .apparent_factor = apparent_factor(comparison),
      .epsilon = inputs.epsilon,
      .drifted = drifted_};
  const bool hooked_weight = circumstances_.hooked && role == trace::TENSOR_ROLE_PARAMETER;
  const bool stepped = hooked_weight && tensor.key.phase == Phase::optimizer;
  const bool must_be_identical = !limit && (is_discrete(tensor.sample()) || circumstances_.exact);
  if (!must_be_identical && !limit && has_parted(tensor) && role != trace::TENSOR_ROLE_PARAMETER) {
    result.allowed = result.allowed_factor = std::numeric_limits<double>::infinity();
    if (is_activation(tensor) && inputs.error < blinding_error)
      result.allowed = absurd_error * hints.conditioning;
  } else if (!must_be_identical) {
    result.allowed = limit ? *limit : allowance(comparison, inputs, hints);
    result.allowed_factor = limit ? *limit : factor_allowance(tensor, inputs, hints);
    if (stepped) result.allowed_factor = result.allowed;
    if (!limit && !drifted_ && is_activation(tensor) &&
        (hints.conditioning > 1 || hints.dominant_token)) {
      const double plain = factor_allowance(tensor, inputs, {.routing = hints.routing});
      if (const double even = even_factor(comparison); even > plain) {
        result.factor = std::max(result.factor, even);
        result.allowed_factor = plain;
      }
    }
  }
  // The hashes of a sum's terms say nothing about the sum.
  const bool hashed = comparison.by_shard || !(tensor.has_terms() || comparison.a->has_terms());

  if (limit && std::isinf(*limit)) {
    result.symptom = Symptom::none;
  } else if (comparison.non_finite_differs()) {
    result.symptom = Symptom::non_finite;
  } else if (!comparison.strays.empty() && !limit) {
    result.symptom = Symptom::replicas;
  } else if (must_be_identical) {
    const bool same = hashed ? comparison.identical() : comparison.error <= FLT_EPSILON;
    if (!same) result.symptom = Symptom::bits;
  } else if (result.error > result.allowed) {
    result.symptom = Symptom::distance;
  } else if (result.factor > result.allowed_factor && std::isfinite(result.allowed)) {
    result.symptom = Symptom::factor;
  } else if (!limit && !drifted_ && tensor.key.phase == Phase::forward &&
             tensor.key.recompute_pass == 0) {
    result.tokens = hints.routing->unexplained_tokens(comparison);
    if (!result.tokens.empty()) result.symptom = Symptom::spot;
  }

  result.sudden =
      result.symptom == Symptom::none && !state &&
      (is_sudden(comparison, inputs, hints) || is_gross_factor(comparison, result, inputs, hints));
  judge_beside_flips(comparison, inputs, hints, result);

  // Each step's activations start afresh.
  if (state) result.upstream_error = result.steady_upstream_error = 0;
  // Weights that the optimizer has changed are first used in the next step.
  if (role == trace::TENSOR_ROLE_PARAMETER && result.error > 0)
    (stepped ? weights_differ_ : drifted_) = true;
  if (hooked_weight)
    weights_[{tensor.key.site, tensor.key.name}] = {reference_sketch(comparison), result.error};
  // A result that cancels to nothing but rounding says nothing about drift.
  if ((role == trace::TENSOR_ROLE_ACTIVATION || role == trace::TENSOR_ROLE_ACTIVATION_GRADIENT) &&
      result.symptom == Symptom::none && hints.conditioning < 100) {
    double& worst = worst_errors_[role == trace::TENSOR_ROLE_ACTIVATION ? 0 : 1];
    worst = std::max(worst, result.error);
    worst_errors_[1] = std::max(worst_errors_[0], worst_errors_[1]);
  }
  const bool feeds_only_the_optimizer =
      circumstances_.hooked && role == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
  if (role != trace::TENSOR_ROLE_UPDATE && !stepped && !feeds_only_the_optimizer)
    take_worst(worst_so_far_, result);
  return current_[tensor.key] = result;
}

void Judge::assume_healthy(const WholeTensor& tensor) {
  Judgement result = worst_input(tensor);
  result.epsilon = std::max(result.epsilon, epsilon_of(tensor.sample().dtype()));
  result.error = std::max({result.error, unseen_epsilons * result.epsilon, least_unseen_error});
  result.steady_error = std::max(result.steady_error, unseen_epsilons * result.epsilon);
  current_[tensor.key] = result;
}

const Judgement& Judge::excuse(const TensorKey& key, double error) {
  const Judgement result{.error = error, .allowed = error, .factor = error * error};
  take_worst(worst_so_far_, result);
  return current_[key] = result;
}

}  // namespace rankscope::analysis
