#include "viewer/diff/noise/judge.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

#include "formats/trace/conventions.h"
#include "formats/trace/values.h"
#include "viewer/diff/measure/factors.h"
#include "viewer/diff/measure/step_pair.h"
#include "viewer/diff/noise/conditioning.h"

namespace rankscope::analysis {
namespace {

constexpr double unlimited = HUGE_VAL;

Sketch reference_sketch(const Comparison& comparison) {
  Sketch sum;
  for (const Part& part : comparison.parts) sum.add(part.a.sketch);
  return sum;
}

void take_worst(Errors& worst, const Errors& other) {
  for (const auto figure :
       {&Errors::error, &Errors::factor, &Errors::upstream_error, &Errors::upstream_token_error,
        &Errors::unflipped_error, &Errors::unflipped_upstream_error, &Errors::weight_error,
        &Errors::concentration, &Errors::epsilon})
    worst.*figure = std::max(worst.*figure, other.*figure);
}

// Healthy layouts of a dense model differ by up to 2 epsilon in bf16, and by 1e-6 in fp32.
void assume_healthy_error(double epsilon, Errors& errors) {
  errors.epsilon = std::max(errors.epsilon, epsilon);
  errors.error = std::max({errors.error, 4 * errors.epsilon, 1e-5});
  errors.unflipped_error = std::max(errors.unflipped_error, 4 * errors.epsilon);
}

bool is_state(const WholeTensor& tensor) {
  return role_of(tensor) == trace::TENSOR_ROLE_PARAMETER ||
         role_of(tensor) == trace::TENSOR_ROLE_UPDATE;
}

double elements_of(const WholeTensor& tensor) {
  return static_cast<double>(whole_rows(tensor.placement())) *
         static_cast<double>(whole_columns(tensor.placement()));
}

// A bias is added to the output, and a norm's weight may be added to 1. Both start near 0, where
// even a large relative error is nothing. A table's error lies in the few rows that have been used.
double influence_of(const Judgement& weight, const WholeTensor& reader, bool looked_up) {
  if (is_state(reader)) return 1;
  if (!weight.vector_size) return looked_up ? std::max(std::sqrt(weight.table_rows) / 3, 1.0) : 1;
  const bool forward = role_of(reader) == trace::TENSOR_ROLE_ACTIVATION;
  const double unit = forward ? std::min(root_mean_square(reader), 1.0) : 1;
  return *weight.vector_size < unit ? *weight.vector_size / unit : 1;
}

Errors weighted(Errors errors, double influence) {
  for (double* error : {&errors.error, &errors.factor, &errors.unflipped_error})
    *error *= influence;
  return errors;
}

// `concentration` is that of the gradient that a weight's gradient sums, and otherwise unset.
std::vector<Factor> factors_of(const Comparison& comparison, std::optional<double> concentration) {
  const auto columns = static_cast<double>(whole_columns(comparison.b->placement()));
  const double ranks = std::max(static_cast<double>(comparison.fits.size()) - 1, 1.0);
  // A rekeyed sketch can be much smaller than its tensor, and then a small error along it looks
  // like a large factor. So factors are scaled to the tensor's true norm.
  const double unit = comparison.norm > 0 ? comparison.sketch_norm / comparison.norm : 1;
  std::vector<Factor> factors;
  for (const auto& [rank, fit] : comparison.fits) {
    factors.push_back(
        {.multiple = unit * fit.product / fit.squares,
         .rest = unit * std::sqrt(fit.rest / fit.squares),
         .noise = unit * std::sqrt(fit.rest / std::max(fit.whole, fit.squares)),
         .chance = unit * std::sqrt(fit.variance) / fit.squares,
         .share = std::min(std::sqrt(fit.squares) / comparison.sketch_norm, 1.0),
         .thinness = std::max(std::sqrt(fit.whole / fit.squares / ranks), 1.0),
         .concentration = concentration.value_or(std::min(columns / fit.elements, 1.0))});
  }
  return factors;
}

// A rank with few elements has no fit, so a factor on it shows only in the distance. The loss is
// stated for all ranks together: its value goes into no gradient.
double unfitted_share(const Comparison& comparison) {
  if (elements_of(*comparison.b) == 1) return 1;
  const double whole = comparison.sketch_norm;
  const double even = whole / std::sqrt(static_cast<double>(comparison.rank_squares.size()));
  double least = 1;
  for (const auto& [rank, squares] : comparison.rank_squares) {
    const double norm = std::sqrt(squares);
    if (!comparison.fits.contains(rank) && norm * most_thinness > even && whole > 0)
      least = std::min(least, norm / whole);
  }
  return least;
}

// Fills in the row's figures on tokens, and returns the errors of those that no flip has reached.
std::map<int64_t, double> describe_tokens(const Comparison& comparison, const Routing& routing,
                                          Row& row) {
  // With fewer columns, a token's one projection says too little about it. And no token is off by
  // more than error * sqrt(tokens), which spares fp32 the search.
  const auto columns = static_cast<double>(whole_columns(comparison.b->placement()));
  double elements = 0;
  for (const Part& part : comparison.parts) elements += static_cast<double>(part.a.count);
  if (columns < 16 || comparison.error * std::sqrt(elements / columns) < 0.02) return {};
  std::map<int64_t, double> errors = token_errors(comparison.parts);
  if (errors.empty()) return {};
  std::vector<double> sizes;
  for (const auto& [key, error] : errors) sizes.push_back(error);
  row.median_token_error = upper_median(std::move(sizes));
  std::erase_if(errors, [&](const auto& entry) {
    return routing.may_have_reached(comparison.b->key, entry.first);
  });
  for (const auto& [key, error] : errors) row.token_error = std::max(row.token_error, error);
  return errors;
}

// A view replaces a symptom that is only in doubt, if it is an error itself. One that rests on few
// numbers cannot prove a bug, and is suspicious only where another would be an error.
void consider(Symptom symptom, const View& view, bool can_prove, Judgement& result) {
  const bool proves = can_prove && view.observed > view.error;
  if (result.is_wrong() || (!proves && result.in_doubt) ||
      view.observed <= (can_prove ? view.suspicious : view.error))
    return;
  result.symptom = symptom;
  result.view = view;
  result.in_doubt = !proves;
}

// A few flipped gates leave most columns as they are, so the median band shows the error without
// them.
void judge_beside_gates(const Comparison& comparison, const Hints& hints, Row row,
                        Judgement& result) {
  const std::vector<double> bands = band_errors(comparison.parts, false);
  const auto count = static_cast<double>(bands.size());
  double elements = 0;
  for (const Part& part : comparison.parts) elements += static_cast<double>(part.a.count);
  if (result.is_wrong() || 8 * elements * row.upstream_error >= count) return;
  row.error = std::sqrt(count * upper_median(bands)) / comparison.norm;
  row.flipped_share = hints.flipped_share;
  consider(Symptom::distance, score(row).distance, true, result);
  if (result.is_wrong()) result.tolerance = result.view.error;
}

}  // namespace

void Judge::begin_step(const Circumstances& circumstances) {
  circumstances_ = circumstances;
  previous_ = std::exchange(current_, {});
  worst_updated_ = worst_updated_effect_ = {};
}

Errors Judge::worst_input(const WholeTensor& tensor, bool looked_up) const {
  Errors worst;
  if (tensor.inputs_guessed || circumstances_.sparse) take_worst(worst, worst_so_far_);
  const auto add = [&](const auto& keys, const std::map<TensorKey, Judgement>& judged) {
    for (const TensorKey& key : keys) {
      const auto input = judged.find(key);
      if (input == judged.end()) {
        take_worst(worst, worst_so_far_);
        continue;
      }
      take_worst(worst, weighted(input->second, influence_of(input->second, tensor, looked_up)));
    }
  };
  add(tensor.inputs, current_);
  add(tensor.earlier_inputs, previous_);
  // Hooks record weights after their update, so a gap has taken those that this step uses.
  if (circumstances_.hooked && circumstances_.after_gap) worst.error = worst.factor = unlimited;
  return worst;
}

// As if they were one tensor, in which a gradient that is only rounding weighs nothing.
double Judge::error_of_all_inputs(const WholeTensor& tensor) const {
  double errors = 0;
  double norms = 0;
  for (const TensorKey& key : tensor.inputs) {
    const auto input = current_.find(key);
    if (input == current_.end()) continue;
    errors += std::pow(input->second.error * input->second.norm, 2);
    norms += std::pow(input->second.norm, 2);
  }
  return norms > 0 ? std::sqrt(errors / norms) : unlimited;
}

// Adam acts like a sign: a gradient error g flips about g of the signs, each by a whole step, and
// in a small tensor even one flip matters. The moments remember it, so g is the worst so far.
void Judge::describe_update(const WholeTensor& tensor, Row& row) {
  double& remembered = moment_errors_[tensor.key];
  row.input_error = remembered = std::max({remembered, row.input_error, double{FLT_EPSILON}});
  row.flipped_share = 4 * remembered + 2 / elements_of(tensor);
}

// Hooks see no update, only the weight before it (w) and after it (w'). So the errors of w and of
// the update enter by their shares |w| / |w'| and |w' - w| / |w'| of the reference's sketches.
void Judge::describe_updated_weight(const Comparison& comparison, const Hints& hints, Row& row) {
  const WholeTensor& tensor = *comparison.b;
  const auto before = weights_.find({tensor.key.site, tensor.key.name});
  if (before == weights_.end() || comparison.norm == 0 || circumstances_.after_gap) {
    row.input_error = row.input_factor = unlimited;
    return;
  }
  Errors gradient;
  for (const auto side : {trace::REDUCTION_BEFORE, trace::REDUCTION_AFTER}) {
    for (const Phase phase : {Phase::backward, Phase::optimizer}) {
      const auto found =
          current_.find({phase, tensor.key.site,
                         tensor.key.name + trace::tensor_names::gradient_suffix, 0, 0, side});
      if (found != current_.end()) gradient = found->second;
    }
  }
  row.input_error = gradient.error;
  describe_update(tensor, row);
  // The gradient of the keys' bias is only rounding. In 16 bits that exceeds Adam's epsilon, so the
  // keys' third of a fused bias steps at random.
  if (hints.key_bias && gradient.epsilon > FLT_EPSILON) row.flipped_share += 1.0 / 3;
  const auto& [sketch, error] = before->second;
  const double step =
      std::sqrt(squared_norm(reference_sketch(comparison) - sketch)) / comparison.norm;
  row.input_error =
      error * std::sqrt(squared_norm(sketch)) / comparison.norm + step * row.input_error;
  row.flipped_share *= step * step;
}

Row Judge::row_of(const Comparison& comparison, const Errors& inputs, const Hints& hints) {
  const WholeTensor& tensor = *comparison.b;
  const bool summed = role_of(tensor) == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
  Row row{.error = comparison.error,
          .factors =
              factors_of(comparison, summed ? std::optional(inputs.concentration) : std::nullopt),
          .input_error = inputs.error,
          .input_factor = inputs.factor,
          .upstream_error = inputs.upstream_error,
          .upstream_token_error = inputs.upstream_token_error,
          .drifted = inputs.weight_error > 0,
          .nudged_error = hints.nudged_error,
          .epsilon = inputs.epsilon,
          .terms = static_cast<double>(
              std::max(reduction_length_of(tensor), reduction_length_of(*comparison.a))),
          .coarse_terms = hints.coarse_terms,
          .magnification = hints.magnification,
          .cancellation = comparison.cancellation,
          .flipped_share = hints.flipped_share,
          .summed = summed,
          .sparse = circumstances_.sparse || tensor.inputs_guessed};
  if (summed) row.concentration = inputs.concentration;
  if (comparison.sketch_norm > 0) row.visibility = comparison.sketch_norm / comparison.norm;
  row.unfitted_share = unfitted_share(comparison);
  // The flipped share stands for the rows that went elsewhere, so their error must not count twice.
  if (summed && hints.flipped_share > 0) row.input_error = inputs.unflipped_error;
  if (role_of(tensor) == trace::TENSOR_ROLE_ACTIVATION_GRADIENT) {
    // One without factors has too few elements that count.
    row.concentration = row.factors.empty() ? 1 : row.factors.front().concentration;
  }
  // An input error e flips about e of the gates, and one flip may hit a large element. At most 1 /
  // s elements have a share above s, so the chance of that is below e / s.
  if (hints.gated && comparison.norm > 0 && inputs.upstream_error > 0) {
    row.flipped_share +=
        inputs.upstream_error + std::min(std::pow(peak_of_all(*comparison.a) / comparison.norm, 2),
                                         inputs.upstream_error / rare_flip);
    const auto columns = static_cast<double>(whole_columns(tensor.placement()));
    row.token_flip =
        peak_of_all(*comparison.a) / root_mean_square(*comparison.a) / std::sqrt(columns);
  }
  if (role_of(tensor) == trace::TENSOR_ROLE_UPDATE) describe_update(tensor, row);
  if (role_of(tensor) == trace::TENSOR_ROLE_PARAMETER) {
    if (circumstances_.hooked && is_updated_weight(tensor)) {
      describe_updated_weight(comparison, hints, row);
    } else if (has_no_inputs(tensor) && !circumstances_.first_step) {
      // Without the step before, nothing says how far weights have drifted. But a checkpoint that
      // was loaded wrongly is off by much more than 10%.
      row.input_error = row.input_factor = circumstances_.resumed ? 0.02 : unlimited;
    }
  }
  return row;
}

// A router's flips raise the error of everything after them, which would hide a bug. So the tokens
// that kept their experts get a row of their own.
void Judge::judge_unflipped(const Comparison& comparison, const Errors& inputs, const Hints& hints,
                            Row row, Judgement& result) const {
  const WholeTensor& tensor = *comparison.b;
  const auto measured = hints.routing->unflipped_error(comparison);
  result.unflipped_error = measured.value_or(std::min(result.error, inputs.unflipped_error));
  if (!measured) return;
  // Attention, which may also lie in unseen code, passes a flipped token's error on to others.
  if (!hints.attention && !row.sparse) row.input_error = inputs.unflipped_error;
  row.error = *measured;
  row.upstream_error = inputs.unflipped_upstream_error;
  row.flipped_share -= hints.flipped_share;
  row.factors.clear();
  if (observer_) observer_(tensor, row, true);
  consider(Symptom::distance, score(row).distance, false, result);
}

void Judge::apply_model(const Comparison& comparison, const Errors& inputs, const Hints& hints,
                        Judgement& result) {
  const WholeTensor& tensor = *comparison.b;
  Row row = row_of(comparison, inputs, hints);
  const std::map<int64_t, double> tokens = describe_tokens(comparison, *hints.routing, row);
  if (observer_) observer_(tensor, row, false);
  const Scores scores = score(row);
  result.factor = scores.real_factor;
  result.upstream_token_error = std::max(row.upstream_token_error, row.token_error);
  result.tolerance = scores.distance.error;
  result.factor_tolerance = scores.factor.error;
  if (!row.summed) result.concentration = row.concentration;
  if (!is_state(tensor) && comparison.norm > 0) result.detectable = scores.detectable;
  consider(Symptom::distance, scores.distance, true, result);
  consider(Symptom::factor, scores.factor, true, result);
  consider(Symptom::outlier_tokens, scores.token, false, result);
  if (row.token_flip > 0) judge_beside_gates(comparison, hints, row, result);
  if (hints.routing->any_flip() && !row.drifted)
    judge_unflipped(comparison, inputs, hints, row, result);
  if (result.symptom != Symptom::outlier_tokens) return;
  for (const auto& [key, error] : tokens) {
    if (error > scores.token.error) result.tokens.push_back(key);
  }
}

const Judgement& Judge::judge(const Comparison& comparison, const Hints& hints) {
  const WholeTensor& tensor = *comparison.b;
  const trace::TensorRole role = role_of(tensor);
  const double own_epsilon =
      std::max(epsilon_of(tensor.sample().dtype()), epsilon_of(comparison.a->sample().dtype()));
  Errors inputs = worst_input(tensor, hints.looked_up);
  if (hints.unseen_epsilon > 0) assume_healthy_error(hints.unseen_epsilon, inputs);
  if (hints.copies) take_worst(inputs, is_state(tensor) ? worst_updated_ : worst_updated_effect_);
  if (is_gradient_norm(tensor)) inputs.error = std::min(inputs.error, error_of_all_inputs(tensor));
  // Weights and updates are as precise as their own dtype, whatever made the gradients. And they
  // lead to the next step, whose activations start afresh.
  if (is_state(tensor))
    inputs = {.error = inputs.error, .factor = inputs.factor, .weight_error = inputs.weight_error};
  inputs.epsilon = std::max(inputs.epsilon, own_epsilon);

  Judgement result{inputs};
  result.norm = comparison.norm;
  result.input_error = inputs.error;
  result.inputs_unseen = hints.unseen_epsilon > 0 || hints.copies;
  result.error = result.unflipped_error = comparison.error;
  result.factor = result.concentration = 0;
  if (hints.limit == unlimited) {
    result.factor = result.error;
    result.tolerance = unlimited;
  } else if (comparison.non_finite_differs()) {
    result.symptom = Symptom::non_finite;
  } else if (hints.limit) {
    result.factor = result.error;
    result.tolerance = result.factor_tolerance = *hints.limit;
    if (result.error > result.tolerance) result.symptom = Symptom::distance;
  } else if (circumstances_.exact || role == trace::TENSOR_ROLE_DATA ||
             trace::is_integer(tensor.sample().dtype())) {
    // The hashes of a sum's terms say nothing about the sum.
    const bool hashed = comparison.by_shard || !(tensor.has_terms() || comparison.a->has_terms());
    if (hashed ? !comparison.identical() : comparison.error > FLT_EPSILON)
      result.symptom = Symptom::bits;
    if (is_activation(tensor)) result.detectable = 0;
  } else {
    apply_model(comparison, inputs, hints, result);
  }
  // Mistaken axes put the same values in another order.
  if (hints.axes_are_guessed && result.is_wrong() && has_tokens(tensor.placement()) &&
      std::abs(root_mean_square(tensor) / root_mean_square(*comparison.a) - 1) <
          std::max(inputs.epsilon, 1e-4))
    result.in_doubt = result.may_be_misplaced = true;
  if (!hints.limit && result.symptom != Symptom::non_finite && !comparison.odd_replicas.empty()) {
    result.symptom = Symptom::replicas;
    result.in_doubt = false;
  }

  if (role == trace::TENSOR_ROLE_ACTIVATION) {
    result.upstream_error = std::max(result.upstream_error, result.error);
    result.unflipped_upstream_error =
        std::max(result.unflipped_upstream_error, result.unflipped_error);
  }
  if (role == trace::TENSOR_ROLE_PARAMETER) {
    result.weight_error = result.error;
    result.table_rows = static_cast<double>(whole_rows(tensor.placement()));
    if (result.table_rows == 1) result.vector_size = root_mean_square(*comparison.a);
    if (circumstances_.hooked)
      weights_[{tensor.key.site, tensor.key.name}] = {reference_sketch(comparison), result.error};
    if (is_updated_weight(tensor)) {
      take_worst(worst_updated_, result);
      take_worst(worst_updated_effect_,
                 weighted(result, std::min(result.vector_size.value_or(1), 1.0)));
    }
  }
  const bool leaves_the_step =
      circumstances_.hooked ? is_state(tensor) || role == trace::TENSOR_ROLE_PARAMETER_GRADIENT
                            : role == trace::TENSOR_ROLE_UPDATE;
  if (!leaves_the_step && !result.vector_size && std::isfinite(inputs.error))
    take_worst(worst_so_far_, result);
  return current_[tensor.key] = result;
}

void Judge::assume_healthy(const WholeTensor& tensor) {
  Judgement result{worst_input(tensor)};
  assume_healthy_error(epsilon_of(tensor.sample().dtype()), result);
  current_[tensor.key] = result;
}

const Judgement& Judge::excuse(const TensorKey& key, double error) {
  Judgement result{{.error = error}};
  result.tolerance = error;
  take_worst(worst_so_far_, result);
  return current_[key] = result;
}

}  // namespace rankscope::analysis
