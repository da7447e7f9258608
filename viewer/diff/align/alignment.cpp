#include "viewer/diff/align/alignment.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/align/masks.h"
#include "viewer/diff/measure/scaling.h"
#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// Nothing told the writer what the ranks do, so it placed activations as if each had its own
// samples.
bool is_assumed(const Run& run) {
  return run.layout_says(trace::layout_keys::placements, trace::layout_keys::assumed);
}

bool has_open_scale(const Run& run) {
  return run.layout_says(trace::layout_keys::gradient_scale, trace::layout_keys::open);
}

bool has_axis(const trace::Placement& placement, trace::AxisRole role) {
  return std::ranges::count(placement.axes(), role, &trace::Axis::role) > 0;
}

// Its columns run over positions too, so they move with the padding.
bool depends_on_padding(const trace::Placement& placement) {
  if (!has_axis(placement, trace::AXIS_ROLE_POSITION)) return placement.axes_size() > 2;
  return placement.axes_size() == 4 && placement.axes(2).role() == trace::AXIS_ROLE_POSITION &&
         placement.axes(3).extent() == placement.axes(2).extent();
}

void move_tokens(Step& step, const KeyMap& map, const SampleMatch& match) {
  edit_tensors(step, [&](const Event& piece, trace::Tensor& tensor) {
    const trace::Placement& placement = tensor.placement();
    if (!has_tokens(placement) || !is_placed(placement) || !tensor.has_fingerprint()) return;
    const bool by_sample = !has_axis(placement, trace::AXIS_ROLE_POSITION) &&
                           !has_axis(placement, trace::AXIS_ROLE_TOKEN);
    if (match.trimmed && depends_on_padding(placement)) {
      tensor.set_role(trace::TENSOR_ROLE_LOCAL);
      return;
    }
    std::vector<int64_t> keys = row_keys(placement);
    const bool known = std::ranges::all_of(keys, [&](int64_t& key) {
      const auto moved = by_sample ? map.sample(key) : map.token(key);
      key = moved.value_or(-1);
      return moved.has_value();
    });
    if (!known || !rekey(tensor, keys, match.positions, piece.header().sketch()))
      tensor.mutable_placement()->set_unknown(true);
  });
}

// A token that changed expert is judged at the router. Each run's experts keep the rows of both.
void key_expert_rows(Step& step, const Routes& own, const Routes& other) {
  edit_tensors(step, [&](const Event& piece, trace::Tensor& tensor) {
    auto rows = own.rows_of(piece);
    if (!rows) return;
    for (int64_t& key : rows->keys) {
      if (!other.may_hold(rows->router, key)) key = -1;
    }
    rekey(tensor, rows->keys, rows->positions, piece.header().sketch());
  });
}

std::set<std::tuple<int64_t, int32_t, int64_t>> samples_by_microbatch(const Step& step) {
  std::set<std::tuple<int64_t, int32_t, int64_t>> held;
  for (const RankStep& rank_step : step.rank_steps) {
    std::set<int32_t> seen;
    for (const Record& record : rank_step.records()) {
      const trace::Placement& placement = record.tensor().placement();
      if (!has_tokens(placement) || !seen.insert(record.microbatch()).second) continue;
      for (const int64_t sample : footprint_of(placement).samples)
        held.emplace(rank_step.rank(), record.microbatch(), sample);
    }
  }
  return held;
}

// ---- The factor on gradients before their reduction ----

// The median of b / a over the gradients that the backward pass left.
std::optional<double> final_ratio(const Assembly& a, const Assembly& b) {
  std::vector<double> factors;
  for (const auto& [key, tensor] : b.tensors()) {
    TensorKey reduced = key;
    reduced.reduction = trace::REDUCTION_AFTER;
    if (role_of(tensor) != trace::TENSOR_ROLE_PARAMETER_GRADIENT || is_received_gradient(tensor) ||
        (key != reduced && b.find(reduced) != nullptr)) {
      continue;
    }
    if (const auto ratio = ratio_of(counterpart(a, reduced), &tensor))
      factors.push_back(ratio->factor);
  }
  return factors.empty() ? std::nullopt : std::optional(upper_median(std::move(factors)));
}

// The nearest whole number, or inverse of one.
double nearest_size(double factor) {
  return factor >= 1 ? std::round(factor) : 1 / std::round(1 / factor);
}

// A job may divide its loss before the backward pass, or its gradients after it. What has cancelled
// by the time that the optimizer runs is no difference.
double cancelled_factor(const StepView& a, const StepView& b, bool open) {
  const auto [reference, own] =
      first_shared(a.assembly, b.assembly, trace::TENSOR_ROLE_ACTIVATION_GRADIENT);
  const auto first = ratio_of(reference, own);
  if (!first) return 1;
  const double size = nearest_size(first->factor);
  const bool is_size = std::abs(first->factor / size - 1) <= std::max(first->rest, 1e-5);
  if (is_size && size == 1) return 1;
  const auto last = final_ratio(a.assembly, b.assembly);
  if (last && std::abs(std::log(*last)) < std::abs(std::log(first->factor)) / 4)
    return is_size ? size : first->factor;
  if (!open) return 1;
  // The factor does not cancel, so there is a bug. The trace leaves open whether the job sums or
  // averages over its ranks, so a group's size is still divided out, and the rest is reported.
  const auto is_group_size = [&](double factor) {
    const auto ranks = static_cast<double>((factor >= 1 ? b : a).run.world_size());
    return std::fmod(ranks, std::round(std::max(factor, 1 / factor))) == 0;
  };
  if (std::abs(first->factor / size - 1) < 0.1 && is_group_size(size)) return size;
  const double divisor = nearest_size(first->factor / last.value_or(1));
  return is_group_size(divisor) ? divisor : 1;
}

void multiply_scale(trace::Tensor& tensor, double factor) {
  tensor.set_scale((tensor.scale() == 0 ? 1 : tensor.scale()) * factor);
}

void scale_early_gradients(StepView& view, double factor) {
  edit_tensors(view.step, [&](const Event&, trace::Tensor& tensor) {
    if (tensor.role() == trace::TENSOR_ROLE_ACTIVATION_GRADIENT ||
        (tensor.role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
         tensor.reduction() == trace::REDUCTION_BEFORE)) {
      multiply_scale(tensor, factor);
    }
  });
}

bool has_reduced_gradients(const Assembly& assembly) {
  return std::ranges::any_of(assembly.tensors(), [](const auto& entry) {
    return entry.second.sample().role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
           entry.first.reduction == trace::REDUCTION_AFTER;
  });
}

// ---- Clipping by hand ----

// The factor that `own` clips by before it records its reduced gradients, where `other` records its
// own before it clips. The optimizers' inputs show whether it is the right one.
std::optional<double> clipping_by_hand(const StepView& own, const StepView& other) {
  if (own.step.metric(trace::metric_names::max_grad_norm)) return std::nullopt;
  const auto clipping = median_scaling(other.assembly);
  if (!clipping || is_unscaled(*clipping) || !has_reduced_gradients(own.assembly) ||
      !is_unscaled(median_scaling(own.assembly).value_or(0)))
    return std::nullopt;
  const auto ratio = final_ratio(other.assembly, own.assembly);
  if (!ratio) return std::nullopt;
  const auto distance = [&](double factor) { return std::abs(std::log(*ratio / factor)); };
  // A reduction that is off by a group's size is no clipping.
  const double size = nearest_size(*ratio);
  const bool is_size =
      distance(size) < std::min(0.01, distance(*clipping)) &&
      std::fmod(static_cast<double>(own.run.world_size()), std::round(1 / size)) == 0;
  return distance(*clipping) < distance(1) && !is_size ? ratio : std::nullopt;
}

bool undo_clipping_by_hand(StepView& own, const StepView& other) {
  const auto factor = clipping_by_hand(own, other);
  if (!factor) return false;
  edit_tensors(own.step, [&](const Event&, trace::Tensor& tensor) {
    if (tensor.role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
        tensor.reduction() == trace::REDUCTION_AFTER)
      multiply_scale(tensor, *factor);
  });
  return true;
}

}  // namespace

// Leaves `match` empty unless its samples can be trusted.
void Aligner::infer_layout(const StepView& a, const StepView& b, Step& x, Step& y,
                           std::optional<SampleMatch>& match) {
  // Equal samples confirm an assumed layout only against a known one: two runs that both repeat
  // their batch on several ranks would agree too.
  const bool one_known = is_assumed(a.run) != is_assumed(b.run);
  const bool in_a = is_assumed(a.run);
  const auto is_confirmed = [&] {
    return one_known && match && match->same_batch &&
           (in_a ? match->readers.first == a.run.ranks() : match->readers.second == b.run.ranks());
  };
  if (!whole_weights_) {
    whole_weights_.emplace(find_whole_weights(a, b.assembly, is_confirmed()),
                           find_whole_weights(b, a.assembly, is_confirmed()));
  }
  const bool same_model = !(in_a ? whole_weights_->first : whole_weights_->second).empty();
  if (is_confirmed() && inferred_ != Inferred::shared_batch) {
    inferred_ = Inferred::data_parallel;
  } else if (inferred_ != Inferred::data_parallel && one_known && same_model && match &&
             merge_samples_of_ranks(in_a ? x : y, (in_a ? a : b).run.world_size())) {
    match = match_samples(Assembly(x), Assembly(y));
    if (is_confirmed()) inferred_ = Inferred::shared_batch;
    if (inferred_ != Inferred::shared_batch) match.reset();
    if (match) match->same_keys = false;
  } else if (inferred_ != Inferred::data_parallel) {
    match.reset();
  }
  const bool with_terms = match && inferred_ == Inferred::data_parallel;
  place_weights(x, whole_weights_->first, with_terms);
  place_weights(y, whole_weights_->second, with_terms);
}

void Aligner::note_lone_mask(const Step& a, const Step& b) {
  for (const auto& [own, other, name] : {std::tuple(&a, &b, "A"), std::tuple(&b, &a, "B")}) {
    if (!lone_mask_.empty()) return;
    if (const auto site = site_of_lone_mask(*own, *other))
      lone_mask_ = fmt::format("Only {} gives {} an attention mask", name, *site);
  }
}

Aligned Aligner::align(const StepView& a, const StepView& b, bool whole) {
  Aligned aligned{&a, &b, {same_layout_, whole && a.step.finished() && b.step.finished()}};
  if (!counts_samples(a.run) && !counts_samples(b.run)) return aligned;
  std::optional<SampleMatch> match = match_samples(a.assembly, b.assembly);
  Step x = a.step;
  Step y = b.step;
  unify_masks(x, y);
  note_lone_mask(x, y);
  cut_differently_ = cut_differently_ || (match && match->cut_differently);
  if (match && match->cut_differently) match.reset();
  if (!same_layout_ && (is_assumed(a.run) || is_assumed(b.run))) infer_layout(a, b, x, y, match);
  if (match && !match->same_keys) {
    projected_ = true;
    move_tokens(x, match->a, *match);
    move_tokens(y, match->b, *match);
  } else if (!match && !same_layout_) {
    unplace_tokens(x);
    unplace_tokens(y);
  }
  if (match && inferred_ == Inferred::shared_batch) {
    const bool in_a = is_assumed(a.run);
    place_copies_and_terms(in_a ? x : y, in_a ? y : x);
  }
  const Routes routes_a(x);
  const Routes routes_b(y);
  key_expert_rows(x, routes_a, routes_b);
  key_expert_rows(y, routes_b, routes_a);

  // Pieces pair up by rank only if each rank and microbatch had the same samples in both runs.
  aligned.pairing.same_layout =
      same_layout_ && samples_by_microbatch(x) == samples_by_microbatch(y);
  aligned.a = (aligned.copy_a = std::make_unique<StepView>(a.run, std::move(x))).get();
  aligned.b = (aligned.copy_b = std::make_unique<StepView>(b.run, std::move(y))).get();

  if (!undo_clipping_by_hand(*aligned.copy_b, *aligned.a))
    undo_clipping_by_hand(*aligned.copy_a, *aligned.b);
  const bool open = !same_layout_ && (has_open_scale(a.run) || has_open_scale(b.run));
  const double factor = cancelled_factor(*aligned.a, *aligned.b, open);
  if (factor == 1) return aligned;
  if (!open && !cancelled_factor_ && std::abs(factor - 1) > 0.1) cancelled_factor_ = factor;
  // Where a run has no reduced gradients, its terms are what the optimizer got.
  if (has_reduced_gradients(b.assembly)) {
    scale_early_gradients(*aligned.copy_b, factor);
  } else {
    scale_early_gradients(*aligned.copy_a, 1 / factor);
  }
  return aligned;
}

std::vector<Finding> Aligner::notes(bool diverged) const {
  std::vector<Finding> notes;
  const auto note = [&](std::string message, const char* detail, const char* advice = "") {
    notes.emplace_back(config_note(std::move(message), advice)).details = {detail};
  };
  if (projected_ && inferred_ != Inferred::shared_batch) {
    note("The runs divide the batch differently, so samples were matched by their content",
         "Activations were compared through one number a token, which is weaker evidence than "
         "their sketches. Samples have the numbers that they have in A.");
  }
  if (inferred_ == Inferred::shared_batch) {
    note("No wrapper says what the ranks do, and each reads the whole batch",
         "A tensor of the full size was taken as a replica, or as a term of a sum where that fits. "
         "Smaller ones were left out.");
  } else if (inferred_ == Inferred::data_parallel) {
    note("No wrapper says what the ranks do, so they were taken as data parallel",
         "Together they read the other run's batch.");
  }
  if (cut_differently_) {
    note("The runs read the same tokens, but cut into other sequences",
         "So their activations cannot be compared.",
         "If ranks split each sequence, say how: rankscope record --rules FILE.");
  }
  if (!lone_mask_.empty() && diverged) {
    note(lone_mask_, "That mask is not merely causal, so it cannot be left out.",
         "If the runs part in attention, check that padding, windows and the boundaries of "
         "documents reach it in both.");
  }
  if (cancelled_factor_ && !diverged) {
    note(fmt::format("Within the backward pass, B's gradients are {:.4g} times A's",
                     *cancelled_factor_),
         "That is harmless: the factor has cancelled when the optimizer gets them.");
  }
  return notes;
}

}  // namespace rankscope::analysis
