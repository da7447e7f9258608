#include "viewer/analysis/diff/judge.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>
#include <utility>

#include "formats/trace/values.h"

namespace rankscope::analysis {
namespace {

// How many times an operation may magnify the relative error of its worst input.
constexpr double gain = 6;
// The same where unrecorded operations lie between two tensors.
constexpr double sparse_gain = 20;
// Arithmetic is fp32 whatever the storage. In its epsilons, before the reduction's share.
constexpr double arithmetic_roundings = 64;
// A rerun with nudged inputs comes within about 2.3 times of the true noise.
constexpr double noise_margin = 6;
constexpr double sigmas = 6;

bool is_discrete(const trace::Tensor& tensor) {
  return trace::is_integer(tensor.dtype()) || tensor.role() == trace::TENSOR_ROLE_DATA;
}

void take_worst(Judgement& worst, const Judgement& other) {
  worst.error = std::max(worst.error, other.error);
  worst.factor = std::max(worst.factor, other.factor);
  worst.spot = std::max(worst.spot, other.spot);
  worst.epsilon = std::max(worst.epsilon, other.epsilon);
}

// The part of the largest factor that chance cannot explain.
double certain_factor(const Comparison& comparison) {
  double largest = 0;
  for (const auto& [rank, factor] : comparison.factors()) {
    largest = std::max(largest, std::abs(factor.excess) - sigmas * factor.deviation);
  }
  // Noise correlates with the values that hold it by its own square.
  return std::max(largest - comparison.error * comparison.error, 0.0);
}

}  // namespace

void Judge::begin_step(const Circumstances& circumstances) {
  circumstances_ = circumstances;
  previous_ = std::exchange(current_, {});
  weight_error_ = 0;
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

double Judge::allowance(const Comparison& comparison, const Judgement& inputs) {
  const WholeTensor& tensor = *comparison.b;
  const trace::TensorRole role = tensor.sample().role();
  if (role == trace::TENSOR_ROLE_PARAMETER && tensor.inputs.empty() &&
      tensor.earlier_inputs.empty()) {
    // Without the step before, nothing says how far the weights may have drifted.
    return circumstances_.first_step ? inputs.epsilon : std::numeric_limits<double>::infinity();
  }
  const auto terms =
      static_cast<double>(std::max(tensor.reduction_length, comparison.a->reduction_length));
  const double rounding = inputs.epsilon + FLT_EPSILON * (arithmetic_roundings + std::sqrt(terms));
  if (role == trace::TENSOR_ROLE_UPDATE) {
    // Adam acts like a sign. A gradient error of e flips about e of the signs, each by the whole
    // step, and the moments remember it.
    double& remembered = moment_errors_[tensor.key];
    remembered = std::max({remembered, inputs.error, double{FLT_EPSILON}});
    return rounding + gain * std::max(remembered, std::sqrt(remembered));
  }
  const bool sparse = circumstances_.sparse || tensor.inputs_guessed;
  return comparison.cancellation *
         (sparse ? sparse_gain * (inputs.error + rounding / 4) : gain * inputs.error + rounding);
}

const Judgement& Judge::judge(const Comparison& comparison, const Hints& hints) {
  const auto& [limit, noise, flip_error, routing] = hints;
  const WholeTensor& tensor = *comparison.b;
  const trace::TensorRole role = tensor.sample().role();
  const double own_epsilon =
      std::max(epsilon_of(tensor.sample().dtype()), epsilon_of(comparison.a->sample().dtype()));
  Judgement inputs = worst_input(tensor);
  inputs.error = std::max(inputs.error, flip_error);
  // Weights and updates are as precise as their own dtype, whatever made the gradients.
  const bool state = role == trace::TENSOR_ROLE_PARAMETER || role == trace::TENSOR_ROLE_UPDATE;
  inputs.epsilon = state ? own_epsilon : std::max(inputs.epsilon, own_epsilon);

  Judgement result{.error = comparison.error,
                   .input_error = inputs.error,
                   .factor = certain_factor(comparison),
                   .epsilon = inputs.epsilon};
  const bool must_be_identical = !limit && (is_discrete(tensor.sample()) || circumstances_.exact);
  if (!must_be_identical) {
    result.allowed = allowance(comparison, inputs);
    if (noise && !state) {
      result.allowed = noise_margin * *noise + inputs.epsilon + FLT_EPSILON * arithmetic_roundings;
    }
    result.allowed_factor = inputs.epsilon + FLT_EPSILON * arithmetic_roundings +
                            gain * (inputs.factor + weight_error_) + inputs.error / 2;
    if (limit) result.allowed = result.allowed_factor = *limit;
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
  }

  if (role == trace::TENSOR_ROLE_PARAMETER) weight_error_ = std::max(weight_error_, result.error);
  if (role != trace::TENSOR_ROLE_UPDATE) take_worst(worst_so_far_, result);
  return current_[tensor.key] = result;
}

const Judgement& Judge::excuse(const TensorKey& key, double error) {
  const Judgement result{.error = error, .allowed = error, .factor = error * error};
  take_worst(worst_so_far_, result);
  return current_[key] = result;
}

}  // namespace rankscope::analysis
