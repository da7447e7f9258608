#include "viewer/diff/step_diff.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/diff/describe/divergence.h"
#include "viewer/diff/describe/hidden_inputs.h"
#include "viewer/diff/describe/missing_records.h"
#include "viewer/diff/optimizer/optimizer_diff.h"
#include "viewer/model/events.h"
#include "viewer/model/updates.h"

namespace rankscope::analysis {
namespace {

// Each finding costs a search, and a reader acts on the first.
constexpr size_t most_divergences = 4;

bool has_local_role(const WholeTensor* tensor) {
  return tensor != nullptr && std::ranges::any_of(tensor->shards, [](const Shard& shard) {
           return shard.first().tensor().role() == trace::TENSOR_ROLE_LOCAL;
         });
}

bool reads_any(const WholeTensor& tensor, const std::set<TensorKey>& keys) {
  return std::ranges::any_of(tensor.inputs,
                             [&](const TensorKey& key) { return keys.contains(key); });
}

// These are compared as inputs of the optimizer, or only to explain another difference.
bool is_passed_over(const WholeTensor& tensor) {
  return is_auxiliary(tensor) || is_received_gradient(tensor);
}

class StepDiff {
 public:
  StepDiff(const StepPair& pair, const Overrides& overrides, Judge& judge, Uncompared& uncompared)
      : pair_(pair), overrides_(overrides), judge_(judge), uncompared_(uncompared) {
    for (const WholeTensor* tensor : order_) {
      if (is_passed_over(*tensor)) pass_over(*tensor);
    }
    std::erase_if(order_, [](const WholeTensor* tensor) { return is_passed_over(*tensor); });
    std::ranges::stable_partition(
        order_, [&](const WholeTensor* tensor) { return !step_judge_.is_after_update(*tensor); });
  }

  StepResult run() {
    // Judging goes in order, but measuring need not. A few at a time bound the memory.
    constexpr size_t batch = 32;
    for (size_t first = 0; first < order_.size(); first += batch) {
      std::vector<std::optional<Comparison>> measured(std::min(batch, order_.size() - first));
      parallel_for(measured.size(),
                   [&](size_t i) { measured[i] = pair_.measure(order_[first + i], false); });
      for (size_t i = 0; i < measured.size(); ++i) visit(first + i, measured[i]);
    }
    std::set<TensorKey> in_b;
    for (const WholeTensor* tensor : order_) in_b.insert(layout_free(tensor->key));
    for (const WholeTensor* tensor : pair_.a.assembly.in_execution_order()) {
      const bool dropped = step_judge_.skipped() && tensor->key.phase == Phase::optimizer;
      if (!in_b.contains(layout_free(tensor->key)) && !dropped && !is_passed_over(*tensor))
        note_absent(*tensor);
    }
    if (unplaced_ > 0 && (!compared_gradients_ || unplaced_ >= compared_activations_))
      uncompared_.unplaced_are_covered = false;
    result_.flipped_tokens = step_judge_.flipped_tokens();
    result_.noise = noise_;
    for (const auto& [site, sharpest] : weight_gradients_)
      note_detectable(sharpest.second, sharpest.first);
    rank_divergences();
    std::vector<WrongTensor> wrong;
    for (Divergence& one : found_) wrong.push_back({std::move(one.clue), one.tensor});
    result_.divergences = charge_optimizer(pair_, overrides_, judge_, judgements_,
                                           step_judge_.skipped(), std::move(wrong));
    if (suspect_ && !result_.divergences.empty() && is_result_of_update(*order_[suspect_->first]))
      result_.warning.reset();
    return std::move(result_);
  }

 private:
  struct Divergence {
    Clue clue;
    const WholeTensor* tensor = nullptr;
    const Judgement* judgement = nullptr;
    bool inputs_compared = false;
  };

  // What reads it must not take it for an input of which nothing is known.
  void pass_over(const WholeTensor& tensor) {
    judge_.excuse(tensor.key, 0);
    if (!judge_.circumstances().incomplete) return;
    for (const Event& copy : tensor.copies()) compared_.insert(copy.record);
  }

  void visit(size_t index, const std::optional<Comparison>& comparison) {
    const WholeTensor& tensor = *order_[index];
    const bool inherited =
        reads_any(tensor, wrong_) || (step_judge_.is_after_update(tensor) && !wrong_.empty());
    if (inherited) wrong_.insert(tensor.key);
    if (reads_any(tensor, suspected_)) suspected_.insert(tensor.key);
    if (!inherited && step_judge_.discard_if_overflowed(tensor)) return;
    if (!comparison) return note_unmeasured(tensor);
    if (comparison->partial) note_absent(tensor);
    if (comparison->partial && comparison->parts.empty()) {
      if (role_of(tensor) == trace::TENSOR_ROLE_LOCAL) judge_.excuse(tensor.key, 0);
      return;
    }
    std::optional<Misrouting> misrouting;
    const Judgement& judgement = step_judge_.judge(*comparison, misrouting);
    note_compared(*comparison, judgement);
    judgements_[&tensor] = &judgement;
    if (judgement.is_wrong() || misrouting) {
      if (!inherited && suspected_.contains(tensor.key))
        confirm_suspicion(judgement, misrouting.has_value());
      wrong_.insert(tensor.key);
      if (!inherited) add_divergence(index, judgement, misrouting);
    } else if (judgement.in_doubt && wrong_.empty() && !suspect_) {
      suspect_ = {index, &judgement};
      suspected_.insert(tensor.key);
      result_.warning = as_suspicion(describe(index, judgement).finding, judgement, noise_);
    }
  }

  // An error in what was made from a suspicious tensor shows that the suspicion was right,
  // unless drift may have raised that, and the error is so much larger that it has its own cause.
  void confirm_suspicion(const Judgement& effect, bool is_misrouting) {
    constexpr double most_growth = 8;
    const bool follows =
        !noise_.drifted || is_misrouting || effect.error <= most_growth * suspect_->second->error;
    if (!wrong_.empty() || !follows) return;
    add_divergence(suspect_->first, *suspect_->second, std::nullopt);
    result_.warning.reset();
  }

  [[nodiscard]] bool is_ignored(const WholeTensor& tensor) const {
    return overrides_.limit_for(tensor.key.site, tensor.key.name) == HUGE_VAL ||
           has_local_role(&tensor);
  }

  void note_absent(const WholeTensor& tensor) {
    if ((pair_.hooked && is_incidental(tensor)) || is_ignored(tensor)) return;
    uncompared_.absent.add(place_of(tensor.key, pair_.b.step.number));
    any_absent_ = true;
  }

  void note_unmeasured(const WholeTensor& tensor) {
    const WholeTensor* reference = counterpart(pair_.a.assembly, tensor.key);
    if (has_local_role(&tensor) || has_local_role(reference)) {
      uncompared_.evaluation |= tensor.key.name.starts_with(trace::tensor_names::evaluation);
      // Offsets and sizes say nothing about the error of what is made from them.
      if (!pair_.hooked || trace::is_integer(tensor.sample().dtype())) judge_.excuse(tensor.key, 0);
    } else if (reference == nullptr) {
      note_absent(tensor);
    } else if (!is_ignored(tensor)) {
      judge_.assume_healthy(tensor);
      // The sum of the terms is compared after its reduction.
      if (pair_.hooked && tensor.key.reduction == trace::REDUCTION_BEFORE && !is_activation(tensor))
        return;
      if (!is_activation(tensor)) uncompared_.unplaced_are_covered = false;
      uncompared_.unplaced.add(place_of(tensor.key, pair_.b.step.number));
      ++unplaced_;
    }
  }

  void note_compared(const Comparison& comparison, const Judgement& judgement) {
    const WholeTensor& tensor = *comparison.b;
    const trace::TensorRole role = role_of(tensor);
    compared_activations_ += is_activation(tensor) ? 1 : 0;
    compared_gradients_ |= role == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
    if (judge_.circumstances().incomplete) add_compared(comparison, compared_);
    result_.tensors.push_back(
        {place_of(tensor.key, pair_.b.step.number), judgement.error, judgement.tolerance});
    if (wrong_.empty() && !judgement.is_wrong()) note_sensitivity(tensor, judgement);
    // Adam's updates are far noisier than what they do to the weights.
    if (role == trace::TENSOR_ROLE_UPDATE || role == trace::TENSOR_ROLE_CHOICE ||
        judgement.error <= result_.agreement.worst_error)
      return;
    result_.agreement.worst_error = judgement.error;
    result_.agreement.worst_tensor = tensor.key.site + " " + tensor.key.name;
  }

  void note_sensitivity(const WholeTensor& tensor, const Judgement& judgement) {
    noise_.drifted |= is_activation(tensor) && judgement.weight_error > 0;
    noise_.flipped = step_judge_.flipped_tokens() > 0;
    noise_.coarse |= judgement.epsilon > FLT_EPSILON;
    if (!judgement.detectable) return;
    if (role_of(tensor) != trace::TENSOR_ROLE_PARAMETER_GRADIENT)
      return note_detectable(tensor.key, *judgement.detectable);
    // An operation that gets its weights' gradients wrong shows in the sharpest of them.
    auto& [detectable, key] =
        weight_gradients_.try_emplace(tensor.key.site, HUGE_VAL, tensor.key).first->second;
    if (*judgement.detectable < detectable)
      std::tie(detectable, key) = std::pair(*judgement.detectable, tensor.key);
  }

  void note_detectable(const TensorKey& key, double error) {
    StepAgreement& step = result_.agreement;
    const bool forward = key.phase < Phase::backward;
    double& detectable = forward ? step.detectable_error : step.detectable_backward_error;
    if (error <= detectable) return;
    detectable = error;
    (forward ? step.bluntest : step.bluntest_backward) = key.site + " " + key.name;
  }

  [[nodiscard]] Clue describe(size_t index, const Judgement& judgement) const {
    return describe_divergence(pair_.b, *pair_.measure(order_[index], true), judgement,
                               descendants(index));
  }

  // One finding an operation, from the first of its results that shows the rank.
  void add_divergence(size_t index, const Judgement& judgement,
                      const std::optional<Misrouting>& misrouting) {
    const WholeTensor& tensor = *order_[index];
    const std::string site = origin_of(tensor.first()).site;
    const auto same = std::ranges::find_if(found_, [&](const Divergence& other) {
      const Place& place = other.clue.finding.place;
      return place.site == site && place.phase == tensor.key.phase;
    });
    const bool is_new = same == found_.end();
    if (is_new ? found_.size() == most_divergences : !same->clue.finding.ranks.empty()) return;
    Clue clue = misrouting ? describe_misrouting(pair_.b, *misrouting) : describe(index, judgement);
    describe_hidden_inputs(pair_, tensor, clue.finding);
    if (unplaced_ > 0 && tensor.key.phase >= Phase::forward)
      describe_earlier_cause("Tensors before it could not be compared", clue.finding);
    if (has_unmatched_terms(pair_, tensor))
      describe_earlier_cause("Only one run recorded the terms of this sum", clue.finding);
    if (is_new) {
      found_.push_back({std::move(clue), &tensor, &judgement});
    } else if (!clue.finding.ranks.empty()) {
      *same = {{std::move(clue.finding), same->clue.time}, &tensor, &judgement};
    }
  }

  // The nearest two tensors made from this one that have row projections.
  [[nodiscard]] std::vector<Comparison> descendants(size_t index) const {
    std::set<TensorKey> reached{order_[index]->key};
    std::vector<Comparison> comparisons;
    for (size_t i = index + 1; i < order_.size() && comparisons.size() < 2; ++i) {
      if (!reads_any(*order_[i], reached)) continue;
      reached.insert(order_[i]->key);
      if (order_[i]->sample().fingerprint().row_projections().empty()) continue;
      if (auto next = pair_.measure(order_[i], true)) comparisons.push_back(std::move(*next));
    }
    return comparisons;
  }

  void rank_divergences() {
    const Run& run = pair_.b.run;
    const bool missing = judge_.circumstances().incomplete &&
                         (any_absent_ || std::ssize(run.ranks()) != run.world_size());
    for (auto& [clue, tensor, judgement, inputs_compared] : found_) {
      inputs_compared = !missing || confirm_or_weaken(pair_.b, compared_, *tensor, clue.finding);
      if (inputs_compared && judgement->symptom != Symptom::none)
        describe_inputs(*tensor, *judgement, clue.finding);
    }
    // A divergence with unrecorded inputs may only be an effect of one whose inputs all agree.
    if (std::ranges::any_of(found_, &Divergence::inputs_compared))
      std::erase_if(found_, [](const Divergence& one) { return !one.inputs_compared; });
    // Of one site's forward and backward findings, the one that names the rank goes first.
    const auto named = std::ranges::find_if(found_, [&](const Divergence& one) {
      return one.clue.finding.place.site == found_.front().clue.finding.place.site &&
             !one.clue.finding.ranks.empty();
    });
    if (named != found_.end()) std::rotate(found_.begin(), named, named + 1);
  }

  const StepPair& pair_;
  const Overrides& overrides_;
  Judge& judge_;
  Uncompared& uncompared_;
  StepJudge step_judge_{pair_, overrides_, judge_};
  std::vector<const WholeTensor*> order_ = pair_.b.assembly.in_execution_order();
  std::set<TensorKey> wrong_;  // with all that was made from them
  std::vector<Divergence> found_;
  Judgements judgements_;
  ComparedRecords compared_;  // only if a trace is incomplete
  // The first suspicious tensor, by its place in `order_`, and all that was made from it.
  std::optional<std::pair<size_t, const Judgement*>> suspect_;
  std::set<TensorKey> suspected_;
  std::map<std::string, std::pair<double, TensorKey>> weight_gradients_;  // by site
  Noise noise_{.hooked = pair_.hooked};
  int64_t compared_activations_ = 0;
  int64_t unplaced_ = 0;
  bool compared_gradients_ = false;
  bool any_absent_ = false;
  StepResult result_{.agreement = {.step = pair_.b.step.number}};
};

}  // namespace

StepResult compare_step(const StepPair& pair, const Overrides& overrides, Judge& judge,
                        Uncompared& uncompared) {
  return StepDiff(pair, overrides, judge, uncompared).run();
}

}  // namespace rankscope::analysis
