#include "viewer/diff/noise/judge.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "formats/trace/conventions.h"
#include "formats/trace/values.h"
#include "viewer/diff/measure/factors.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/outliers.h"

namespace rankscope::analysis {
namespace {

constexpr double unlimited = HUGE_VAL;
// How many times a well-conditioned operation may magnify e.
constexpr double gain = 6;
// The same where unrecorded operations lie between two tensors.
constexpr double sparse_gain = 20;
// A few huge rows can dominate an input's norm and hide the error of its other rows, so this many
// times the worst error further upstream passes.
constexpr double upstream_gain = 2;
// However ill-conditioned an operation is, unrelated values, at a distance of sqrt(2), must show.
constexpr double most_magnified = 0.6;
// Arithmetic is fp32 whatever the storage. Its rounding in u32, without that of a long sum.
constexpr double arithmetic_roundings = 64;

size_t pass_of(const WholeTensor& tensor) { return tensor.key.phase >= Phase::backward ? 1 : 0; }

Sketch reference_sketch(const Comparison& comparison) {
  Sketch sum;
  for (const Part& part : comparison.parts) sum.add(part.a.sketch);
  return sum;
}

// r = u + u32 (64 + sqrt(n)): one rounding to the stored dtype, the operation's arithmetic, and the
// random walk of a sum of n terms.
double rounding_of(const Comparison& comparison, const Judgement& inputs) {
  const auto terms = static_cast<double>(
      std::max(reduction_length_of(*comparison.b), reduction_length_of(*comparison.a)));
  return inputs.epsilon + FLT_EPSILON * (arithmetic_roundings + std::sqrt(terms));
}

// Errors do not average out in a gradient that one token carries. In 16 bits, allowing for that
// would cost too much sensitivity until e > 2% shows that the pass has been magnifying.
bool may_magnify_a_token(const Judgement& inputs, const Hints& hints) {
  return hints.dominant_token && (inputs.epsilon <= FLT_EPSILON || inputs.error > 0.02);
}

void take_worst(Judgement& worst, const Judgement& other) {
  for (const auto figure : {&Judgement::error, &Judgement::upstream_error,
                            &Judgement::unflipped_error, &Judgement::unflipped_upstream_error,
                            &Judgement::factor, &Judgement::fitted_factor, &Judgement::epsilon})
    worst.*figure = std::max(worst.*figure, other.*figure);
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
  if (tensor.inputs_guessed || circumstances_.sparse) take_worst(worst, worst_so_far_);
  const auto add = [&](const auto& keys, const std::map<TensorKey, Judgement>& judged) {
    for (const TensorKey& key : keys) {
      const auto input = judged.find(key);
      take_worst(worst, input != judged.end() ? input->second : worst_so_far_);
    }
  };
  add(tensor.inputs, current_);
  add(tensor.earlier_inputs, previous_);
  return worst;
}

double Judge::drift_of(const WholeTensor& tensor) const {
  return drifted_ ? previous_worst_errors_[pass_of(tensor)] : 0;
}

// With drift, healthy operations sometimes magnify far more than usual: at once in the backward
// pass, and from the next step on in the forward pass too.
bool Judge::has_heavy_tail(const WholeTensor& tensor) const {
  return drifted_ && (tensor.key.phase == Phase::backward ||
                      (tensor.key.phase == Phase::forward && drifted_before_));
}

bool Judge::is_past_drift_limit(const WholeTensor& tensor) const {
  return drifted_ && std::max(drift_of(tensor), worst_errors_[pass_of(tensor)]) > drift_limit;
}

// max(rounding, s e, 2 D) + 64 u32 + 6 f, where f is the inputs' factor and s the share of their
// error that can look like a factor.
double Judge::factor_tolerance(const WholeTensor& tensor, const Judgement& inputs,
                               const Hints& hints) const {
  // Noise that is spread over all tokens averages out, whereas the noise of one token is a factor.
  // One token can dominate a weight's gradient, and flips and drift fall on a few tokens.
  const bool of_weight = role_of(tensor) == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
  const bool uneven = drifted_ || hints.routing->any_flip();
  const double share = uneven || may_magnify_a_token(inputs, hints) ? 3 : of_weight ? 2 : 0.5;
  double from_noise = inputs.error * std::max(share, hints.conditioning * (drifted_ ? 3 : 0.5));
  // Factors are measured against b, so an error of e that has shrunk b looks like e / (1 - e).
  if (!uneven) from_noise /= 1 - std::min(inputs.error, 0.9);
  // A module's result that cancels keeps the rounding c u of its terms. Each token of an activation
  // is rounded independently, so together they make a factor of only (c u)^2.
  double rounding = inputs.epsilon * (circumstances_.hooked ? hints.conditioning : 1);
  if (!of_weight) rounding = std::max(inputs.epsilon, rounding * std::min(rounding, 1.0));
  return std::max({rounding, from_noise, 2 * drift_of(tensor)}) +
         FLT_EPSILON * arithmetic_roundings + gain * inputs.factor;
}

// 6 max(g, sqrt(g)) + 4 / sqrt(elements). Adam acts like a sign: a gradient error g flips about g
// of the signs, each by a whole step, which is a distance near sqrt(g). The moments remember it, so
// g is the worst so far. The second term is a few flips, which matter in a small tensor.
double Judge::update_tolerance(const WholeTensor& tensor, double gradient_error) {
  double& remembered = moment_errors_[tensor.key];
  remembered = std::max({remembered, gradient_error, double{FLT_EPSILON}});
  const trace::Placement& placement = tensor.placement();
  const double few_flips = 4 / std::sqrt(static_cast<double>(whole_rows(placement)) *
                                         static_cast<double>(whole_columns(placement)));
  return gain * std::max(remembered, std::sqrt(remembered)) + few_flips;
}

// Hooks see no update, only the weight before it (w, with the error d) and after it (w'). This is
// (2 d |w| + |w' - w| * the update's tolerance) / |w'|, by the reference's sketches.
double Judge::updated_weight_tolerance(const Comparison& comparison, const Hints& hints) {
  const WholeTensor& tensor = *comparison.b;
  const auto before = weights_.find({tensor.key.site, tensor.key.name});
  if (before == weights_.end() || comparison.norm == 0) return unlimited;
  const auto& [sketch, error] = before->second;
  double gradient_error = 0;
  bool coarse = false;
  for (const auto side : {trace::REDUCTION_BEFORE, trace::REDUCTION_AFTER}) {
    for (const Phase phase : {Phase::backward, Phase::optimizer}) {
      const auto gradient =
          current_.find({phase, tensor.key.site,
                         tensor.key.name + trace::tensor_names::gradient_suffix, 0, 0, side});
      if (gradient == current_.end()) continue;
      gradient_error = gradient->second.error;
      coarse = coarse || gradient->second.epsilon > FLT_EPSILON;
    }
  }
  const double step = std::sqrt(squared_norm(reference_sketch(comparison) - sketch));
  // The gradient of the keys' bias is only rounding. In 16 bits that exceeds Adam's epsilon, so the
  // keys' third of a fused bias steps at random: a distance of sqrt(2 / 3) steps.
  const double at_random = coarse && hints.key_bias ? std::sqrt(2.0 / 3) : 0;
  return (2 * error * std::sqrt(squared_norm(sketch)) +
          step * (update_tolerance(tensor, gradient_error) + at_random)) /
         comparison.norm;
}

// T = k (6 e + r), where k is the cancellation among ranks' terms: what a well-conditioned
// operation may reach while the weights agree.
double Judge::base_tolerance(const Comparison& comparison, const Judgement& inputs) const {
  const double rounding = rounding_of(comparison, inputs);
  const bool sparse = circumstances_.sparse || comparison.b->inputs_guessed;
  return comparison.cancellation *
         (sparse ? sparse_gain * (inputs.error + rounding / 4) : gain * inputs.error + rounding);
}

// Of the distance: the largest of T and of what each known source of noise explains.
double Judge::tolerance(const Comparison& comparison, const Judgement& inputs, const Hints& hints) {
  const WholeTensor& tensor = *comparison.b;
  if (role_of(tensor) == trace::TENSOR_ROLE_PARAMETER) {
    if (circumstances_.hooked && tensor.key.phase == Phase::optimizer)
      return inputs.epsilon + 8 * FLT_EPSILON + updated_weight_tolerance(comparison, hints);
    // Without the step before, nothing says how far weights have drifted. But a checkpoint that
    // was loaded wrongly is off by much more than 10%.
    if (has_no_inputs(tensor))
      return circumstances_.first_step ? inputs.epsilon : circumstances_.resumed ? 0.1 : unlimited;
  }
  const double rounding = rounding_of(comparison, inputs);
  if (role_of(tensor) == trace::TENSOR_ROLE_UPDATE)
    return rounding + update_tolerance(tensor, inputs.error);
  const double base = base_tolerance(comparison, inputs);
  const double conditioned = base * hints.conditioning;
  const double gates =
      hints.gated ? std::min(gate_tolerance(comparison, inputs.error, conditioned), most_magnified)
                  : 0;
  // A rerun with nudged inputs comes within about 2.3 times of the true noise.
  if (hints.noise) return std::max({base, gates, 6 * *hints.noise});

  double magnified = std::max(conditioned, upstream_gain * inputs.upstream_error);
  // Errors that lie in single tokens are magnified by those tokens' gain, not by the average.
  if (drifted_ || may_magnify_a_token(inputs, hints)) magnified = std::max(magnified, 4 * base);
  // Conditioning changes gradually as a model trains, so 4 times the last step's gain passes.
  if (const auto before = previous_.find(tensor.key); before != previous_.end()) {
    const double last_gain = before->second.error / (before->second.input_error + rounding);
    magnified = std::max(magnified, 4 * last_gain * (inputs.error + rounding));
  }
  const double tail =
      has_heavy_tail(tensor) ? std::max(std::min(32 * conditioned, 2.0), 10 * drift_of(tensor)) : 0;
  // The last, c r, has no cap: it is for a result that cancels to nothing but rounding.
  return std::max({base, std::min(magnified, most_magnified), 3 * drift_of(tensor), tail, gates,
                   hints.conditioning * rounding});
}

// Drift's tolerances would let real bugs pass. These three signs prove none, but are not healthy.
bool Judge::is_beyond_drift(const Comparison& comparison, const Judgement& inputs,
                            const Hints& hints, const Judgement& result) const {
  const WholeTensor& tensor = *comparison.b;
  if (!drifted_ || hints.limit) return false;
  // A distance above 3 c T, and 10 times the worst of this step and the last.
  if (has_heavy_tail(tensor) && !hints.noise && !hints.gated &&
      is_sudden(comparison.error, 3 * base_tolerance(comparison, inputs) * hints.conditioning,
                std::max(previous_worst_errors_[1], worst_errors_[1])))
    return true;
  if (!is_activation(tensor)) return false;
  // A large factor that the inputs lack: drift hides distances, but makes none in one operation.
  if (is_sudden(result.factor, std::max(drift_limit, gain * inputs.factor),
                inputs.error * hints.conditioning))
    return true;
  // A smaller one that all tokens carry. Drifted weights make those too, but only in the forward
  // pass or from inputs that are far off.
  return tensor.key.phase == Phase::backward && inputs.error < 1.0 / 3 &&
         is_sudden(result.fitted_factor, 0, inputs.fitted_factor * hints.conditioning, 3) &&
         uniform_factor(comparison) > gross_factor;
}

// A router's flips raise e for everything after them, which would hide a bug. So the tokens that
// kept their experts are held to the tolerance that their own inputs give.
void Judge::judge_unflipped(const Comparison& comparison, const Judgement& inputs,
                            const Hints& hints, Judgement& result) const {
  const WholeTensor& tensor = *comparison.b;
  const bool flips = hints.routing->any_flip() && !drifted_;
  const auto measured = flips ? hints.routing->unflipped_error(comparison) : std::nullopt;
  result.unflipped_error =
      measured.value_or(flips ? std::min(result.error, inputs.unflipped_error) : result.error);
  result.unflipped_upstream_error =
      std::max(inputs.unflipped_upstream_error,
               role_of(tensor) == trace::TENSOR_ROLE_ACTIVATION ? result.unflipped_error : 0);
  if (!flips || result.symptom != Symptom::none || hints.limit || hints.noise || hints.gated)
    return;
  const double upstream = upstream_gain * inputs.unflipped_upstream_error;
  if (is_activation(tensor) &&
      result.error > std::max(base_tolerance(comparison, inputs) * hints.conditioning, upstream))
    result.beyond_flips = {result.error, inputs.error};
  // Attention, which may also lie in unseen code, passes a flipped token's error on to others.
  const bool mixes =
      hints.attention || circumstances_.hooked || circumstances_.sparse || tensor.inputs_guessed;
  const Judgement unflipped{.error = inputs.unflipped_error, .epsilon = inputs.epsilon};
  const double own = std::max(base_tolerance(comparison, unflipped), mixes ? 3 * inputs.error : 0);
  if (measured > std::max(own * hints.conditioning, upstream))
    result.beyond_flips = {*measured, unflipped.error};
}

const Judgement& Judge::judge(const Comparison& comparison, const Hints& hints) {
  const std::optional<double>& limit = hints.limit;
  const WholeTensor& tensor = *comparison.b;
  const trace::TensorRole role = role_of(tensor);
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
      // In a heavy tail, only what exceeds 6 times the unexplained rest counts as a factor.
      .factor = significant_factor(comparison, has_heavy_tail(tensor) ? 6 : 0),
      .fitted_factor = fitted_factor(comparison),
      .epsilon = inputs.epsilon,
      .drifted = drifted_};
  const bool hooked_weight = circumstances_.hooked && role == trace::TENSOR_ROLE_PARAMETER;
  const bool updated = hooked_weight && tensor.key.phase == Phase::optimizer;
  const bool must_be_identical =
      !limit && (circumstances_.exact || role == trace::TENSOR_ROLE_DATA ||
                 trace::is_integer(tensor.sample().dtype()));
  if (limit || must_be_identical) {
    result.tolerance = result.factor_tolerance = limit.value_or(0);
  } else if (is_past_drift_limit(tensor) && role != trace::TENSOR_ROLE_PARAMETER) {
    result.tolerance = result.factor_tolerance = unlimited;
    // No drift makes a thousand times the norm out of inputs that still agree.
    if (is_activation(tensor) && inputs.error < drift_limit)
      result.tolerance = 1000 * hints.conditioning;
  } else {
    result.tolerance = tolerance(comparison, inputs, hints);
    result.factor_tolerance = updated ? result.tolerance : factor_tolerance(tensor, inputs, hints);
    // Magnified noise falls unevenly, so a factor that all tokens carry gets no widening.
    if (!drifted_ && is_activation(tensor) && (hints.conditioning > 1 || hints.dominant_token)) {
      const double plain = factor_tolerance(tensor, inputs, {.routing = hints.routing});
      if (const double uniform = uniform_factor(comparison); uniform > plain) {
        result.factor = std::max(result.factor, uniform);
        result.factor_tolerance = plain;
      }
    }
  }
  // The hashes of a sum's terms say nothing about the sum.
  const bool hashed = comparison.by_shard || !(tensor.has_terms() || comparison.a->has_terms());

  if (limit == unlimited) {
    result.symptom = Symptom::none;
  } else if (comparison.non_finite_differs()) {
    result.symptom = Symptom::non_finite;
  } else if (!comparison.odd_replicas.empty() && !limit) {
    result.symptom = Symptom::replicas;
  } else if (must_be_identical) {
    const bool same = hashed ? comparison.identical() : comparison.error <= FLT_EPSILON;
    if (!same) result.symptom = Symptom::bits;
  } else if (result.error > result.tolerance) {
    result.symptom = Symptom::distance;
  } else if (result.factor > result.factor_tolerance && std::isfinite(result.tolerance)) {
    result.symptom = Symptom::factor;
  } else if (!limit && !drifted_ && tensor.key.phase == Phase::forward &&
             tensor.key.recompute_pass == 0) {
    result.tokens = hints.routing->unexplained_tokens(comparison);
    if (!result.tokens.empty()) result.symptom = Symptom::outlier_tokens;
  }
  const bool passes = result.symptom == Symptom::none;
  result.beyond_drift = passes && !state && is_beyond_drift(comparison, inputs, hints, result);
  judge_unflipped(comparison, inputs, hints, result);

  // Weights lead to the next step, whose activations start afresh.
  if (state) result.upstream_error = result.unflipped_upstream_error = 0;
  if (role == trace::TENSOR_ROLE_PARAMETER && result.error > 0)
    (updated ? weights_differ_ : drifted_) = true;
  if (hooked_weight)
    weights_[{tensor.key.site, tensor.key.name}] = {reference_sketch(comparison), result.error};
  // With c >= 100 a result is mostly rounding, and its error says nothing about drift.
  if (is_activation(tensor) && passes && hints.conditioning < 100) {
    double& worst = worst_errors_[role == trace::TENSOR_ROLE_ACTIVATION ? 0 : 1];
    worst = std::max(worst, result.error);
    worst_errors_[1] = std::max(worst_errors_[0], worst_errors_[1]);
  }
  const bool feeds_only_the_optimizer =
      circumstances_.hooked && role == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
  if (role != trace::TENSOR_ROLE_UPDATE && !updated && !feeds_only_the_optimizer)
    take_worst(worst_so_far_, result);
  return current_[tensor.key] = result;
}

// Healthy layouts of a dense model differ by up to 2 u in bf16, and by 1e-6 in fp32.
void Judge::assume_healthy(const WholeTensor& tensor) {
  Judgement result = worst_input(tensor);
  result.epsilon = std::max(result.epsilon, epsilon_of(tensor.sample().dtype()));
  result.error = std::max({result.error, 4 * result.epsilon, 1e-5});
  result.unflipped_error = std::max(result.unflipped_error, 4 * result.epsilon);
  current_[tensor.key] = result;
}

// Noise of the relative size x correlates with the values that hold it by x^2.
const Judgement& Judge::excuse(const TensorKey& key, double error) {
  const Judgement result{.error = error, .tolerance = error, .factor = error * error};
  take_worst(worst_so_far_, result);
  return current_[key] = result;
}

}  // namespace rankscope::analysis
