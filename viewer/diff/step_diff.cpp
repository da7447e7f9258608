#include "viewer/diff/step_diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/diff/describe/divergence.h"
#include "viewer/diff/describe/holes.h"
#include "viewer/diff/measure/factors.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/doubts.h"
#include "viewer/diff/noise/gates.h"
#include "viewer/diff/noise/makers.h"
#include "viewer/diff/noise/spots.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/events.h"
#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// Each finding costs a search, and a reader acts on the first.
constexpr size_t most_divergences = 4;

// The key with everything that a layout may add taken away.
TensorKey plain(TensorKey key) {
  key.name = source_name(key.name);
  key.reduction = trace::REDUCTION_NONE;
  key.recompute_pass = 0;
  return key;
}

// Hooks record these where they first see a tensor, and one layout makes a new tensor where another
// passes on the old. What is computed from them is recorded in every layout.
bool is_incidental(const WholeTensor& tensor) {
  const std::string& name = tensor.key.name;
  return tensor.sample().role() == trace::TENSOR_ROLE_DATA || name.ends_with("_norm") ||
         std::ranges::any_of(
             std::array{trace::tensor_names::input, "grad_", trace::tensor_names::evaluation},
             [&](const char* start) { return name.starts_with(start); });
}

// Both hold the same elements, however they are cut.
bool cover_alike(const WholeTensor& one, const WholeTensor& other) {
  const auto signature = [](const WholeTensor& tensor) {
    uint64_t sum = 0;
    for (const Shard& shard : tensor.shards) sum += shard.region.signature;
    return sum;
  };
  return signature(one) * other.shards.front().terms == signature(other) * one.shards.front().terms;
}

bool is_local_by_nature(const WholeTensor* tensor) {
  return tensor != nullptr && std::ranges::any_of(tensor->shards, [](const Shard& shard) {
           return shard.first().tensor().role() == trace::TENSOR_ROLE_LOCAL;
         });
}

bool has_copies_of_tokens(const WholeTensor& tensor) {
  return std::ranges::any_of(tensor.shards, [](const Shard& shard) {
    const trace::Placement& placement = shard.first().tensor().placement();
    if (!has_tokens(placement)) return false;
    const std::vector<int64_t> keys = row_keys(placement);
    return !keys.empty() && Token::from_key(std::max<int64_t>(keys.front(), 0)).copy > 0;
  });
}

// One step's comparison, while it is under way.
class Pass {
 public:
  Pass(const StepView& a, const StepView& b, const StepView* noise, const Pairing& pairing,
       const Overrides& overrides, Judge& judge, const Circumstances& circumstances)
      : a_(a),
        b_(b),
        noise_(noise),
        pairing_(pairing),
        overrides_(overrides),
        judge_(judge),
        exact_(circumstances.exact),
        hooked_(circumstances.hooked),
        holes_(circumstances.holes),
        order_(b.assembly.in_execution_order()) {}

  StepResult run() {
    result_.agreement.step = b_.step.number;
    // Judging goes in order, but measuring need not. A few at a time bound the memory.
    constexpr size_t batch = 32;
    for (size_t first = 0; first < order_.size(); first += batch) {
      std::vector<std::optional<Comparison>> measured(std::min(batch, order_.size() - first));
      parallel_for(measured.size(), [&](size_t i) {
        measured[i] = compare_with_reference(order_[first + i], false);
      });
      for (size_t i = 0; i < measured.size(); ++i) visit(first + i, measured[i]);
    }
    std::set<TensorKey> in_b;
    for (const WholeTensor* tensor : order_) in_b.insert(plain(tensor->key));
    for (const WholeTensor* tensor : a_.assembly.in_execution_order()) {
      const bool dropped = skipped_ && tensor->key.phase == Phase::optimizer;
      if (!in_b.contains(plain(tensor->key)) && !dropped) note_absent(*tensor);
    }
    if (wrong_.empty()) doubts_.weigh_excused();
    result_.doubt = doubts_.first();
    weigh_inputs();
    // Of one site's forward and backward findings, the one that names the rank goes first.
    auto& found = result_.divergences;
    const auto named = std::ranges::find_if(found, [&](const Clue& clue) {
      return clue.finding.place.site == found.front().finding.place.site &&
             !clue.finding.ranks.empty();
    });
    if (named != found.end()) std::rotate(found.begin(), named, named + 1);
    result_.bridged = compared_gradients_ && !unplaced_weights_ &&
                      std::ssize(result_.unplaced) < compared_activations_;
    if (!order_.empty()) result_.parted = judge_.has_parted(*order_.back());
    if (!allowances_.empty()) {
      const auto middle = allowances_.begin() + std::ssize(allowances_) / 2;
      std::ranges::nth_element(allowances_, middle);
      result_.agreement.detectable_error = *middle;
    }
    return std::move(result_);
  }

 private:
  // What comes out of a hole may be the echo of a difference that is certain.
  void weigh_inputs() {
    const bool holes =
        holes_ && (!result_.unmatched.empty() || std::ssize(b_.run.ranks()) != b_.run.world_size());
    std::vector<Clue> certain;
    for (size_t i = 0; i < diverged_.size(); ++i) {
      Clue& clue = result_.divergences[i];
      const auto [tensor, judgement] = diverged_[i];
      if (holes && !compared_.weigh(b_, *tensor, clue.finding)) continue;
      if (judgement->symptom != Symptom::none) describe_inputs(*tensor, *judgement, clue.finding);
      certain.push_back(clue);
    }
    if (!certain.empty()) result_.divergences = std::move(certain);
  }

  [[nodiscard]] bool is_ignored(const WholeTensor& tensor) const {
    const auto limit = overrides_.limit_for(tensor.key.site, tensor.key.name);
    return is_local_by_nature(&tensor) || (limit && std::isinf(*limit));
  }

  void note_unmatched(const WholeTensor& tensor) {
    if (!is_ignored(tensor)) result_.unmatched.push_back(place_of(tensor.key, b_.step.number));
  }

  void note_absent(const WholeTensor& tensor) {
    if (!hooked_ || !is_incidental(tensor)) note_unmatched(tensor);
  }

  // A tensor of b that has no comparison.
  void pass_over(const WholeTensor& tensor) {
    const WholeTensor* reference = counterpart(a_.assembly, tensor.key);
    if (is_local_by_nature(&tensor) || is_local_by_nature(reference)) {
      // Offsets and sizes say nothing about the error of what is made from them.
      if (!hooked_ || trace::is_integer(tensor.sample().dtype())) judge_.excuse(tensor.key, 0);
    } else if (reference == nullptr) {
      note_absent(tensor);
    } else if (!is_ignored(tensor)) {
      judge_.assume_healthy(tensor);
      // The sum of the terms is compared after its reduction.
      if (hooked_ && tensor.key.reduction == trace::REDUCTION_BEFORE && !is_activation(tensor))
        return;
      unplaced_weights_ = unplaced_weights_ || !is_activation(tensor);
      result_.unplaced.push_back(place_of(tensor.key, b_.step.number));
    }
  }

  [[nodiscard]] std::optional<Comparison> compare_with_reference(const WholeTensor* tensor,
                                                                 bool with_profiles) const {
    const WholeTensor* reference =
        tensor == nullptr ? nullptr : counterpart(a_.assembly, tensor->key);
    if (reference == nullptr) return std::nullopt;
    if ((tensor->is_local() || reference->is_local()) &&
        (!pairing_.same_layout || tensor->is_local() != reference->is_local())) {
      return std::nullopt;
    }
    // Either run may have recorded such a tensor in only some of its microbatches.
    const bool patchy = hooked_ && is_activation(*tensor) && is_incidental(*tensor) &&
                        !cover_alike(*tensor, *reference);
    return compare(*reference, *tensor,
                   {pairing_.same_layout, pairing_.whole && !patchy, with_profiles});
  }

  [[nodiscard]] std::optional<double> noise_of(const WholeTensor& reference) const {
    const WholeTensor* nudged =
        noise_ == nullptr ? nullptr : counterpart(noise_->assembly, reference.key);
    if (nudged == nullptr || nudged->is_local()) return std::nullopt;
    const Comparison comparison =
        compare(reference, *nudged, {.whole = noise_->step.finished(), .with_profiles = false});
    if (comparison.parts.empty()) return std::nullopt;
    return comparison.error;
  }

  // A loss scaler throws such gradients away, and their finite parts need not agree.
  [[nodiscard]] bool has_overflowed(const WholeTensor& tensor) const {
    if (!skipped_ || tensor.key.phase < Phase::backward) return false;
    if (tensor.key.phase == Phase::optimizer ||
        std::ranges::any_of(tensor.inputs,
                            [&](const TensorKey& key) { return overflowed_.contains(key); })) {
      return true;
    }
    const auto any_piece = [](const WholeTensor* whole, const auto& test) {
      return whole != nullptr && std::ranges::any_of(whole->shards, [&](const Shard& shard) {
               return std::ranges::any_of(shard.copies, test);
             });
    };
    const auto is_over = [](const Event& piece) { return count_non_finite(piece.tensor()) > 0; };
    const auto is_close = [&](const Event& piece) {
      return is_over(piece) || peak_of(piece.fingerprint()) > largest_of(trace::DTYPE_F16) / 8;
    };
    const WholeTensor* reference = counterpart(a_.assembly, tensor.key);
    // Once the runs have parted, the reference's size says little about b's.
    return any_piece(reference, is_over) ||
           (any_piece(&tensor, is_over) &&
            (judge_.has_parted(tensor) || any_piece(reference, is_close)));
  }

  void visit(size_t index, const std::optional<Comparison>& comparison) {
    const WholeTensor& tensor = *order_[index];
    const auto is_wrong = [&](const TensorKey& key) { return wrong_.contains(key); };
    const bool inherited = std::ranges::any_of(tensor.inputs, is_wrong);
    if (inherited) wrong_.insert(tensor.key);

    if (!inherited && has_overflowed(tensor)) {
      overflowed_.insert(tensor.key);
      return;
    }
    if (!comparison) return pass_over(tensor);
    if (comparison->partial) note_absent(tensor);
    if (comparison->partial && comparison->parts.empty()) {
      if (tensor.sample().role() == trace::TENSOR_ROLE_LOCAL) judge_.excuse(tensor.key, 0);
      return;
    }
    ++result_.compared;
    if (holes_) compared_.add(*comparison);
    compared_activations_ += is_activation(tensor) ? 1 : 0;
    compared_gradients_ =
        compared_gradients_ || tensor.sample().role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT;
    std::optional<Clue> bug;
    const Judgement& judgement = judge(*comparison, bug);
    note_agreement(tensor, judgement);
    if (judgement.symptom == Symptom::none && !bug) {
      if (wrong_.empty()) raise_doubts(*comparison, judgement);
      return;
    }
    wrong_.insert(tensor.key);
    if (inherited) return;
    const std::string site = origin_of(tensor.shards.front().first()).site;
    const auto same = std::ranges::find_if(result_.divergences, [&](const Clue& clue) {
      return clue.finding.place.site == site && clue.finding.place.phase == tensor.key.phase;
    });
    const bool is_new = same == result_.divergences.end();
    // One finding an operation, from the first of its results that shows the rank.
    if (is_new ? result_.divergences.size() == most_divergences : !same->finding.ranks.empty())
      return;
    Clue clue = bug ? std::move(*bug)
                    : describe_divergence(b_, *compare_with_reference(&tensor, true), judgement,
                                          descendants(index));
    if (!result_.unplaced.empty() && tensor.key.phase >= Phase::forward) {
      clue.finding.confidence = Confidence::likely;
      clue.finding.details.emplace_back(
          "Tensors before it could not be compared, so the cause may lie earlier.");
    } else if (const auto& doubt = doubts_.first()) {
      clue.finding.confidence = Confidence::likely;
      clue.finding.details.push_back(
          fmt::format("{} is in doubt before it, so the cause may lie there.", doubt->place.site));
    }
    if (is_new) {
      result_.divergences.push_back(std::move(clue));
      diverged_.emplace_back(&tensor, &judgement);
    } else if (!clue.finding.ranks.empty()) {
      same->finding = std::move(clue.finding);
      diverged_[same - result_.divergences.begin()] = {&tensor, &judgement};
    }
  }

  const Judgement& judge(const Comparison& comparison, std::optional<Clue>& bug) {
    const WholeTensor& tensor = *comparison.b;
    const auto limit = overrides_.limit_for(tensor.key.site, tensor.key.name);
    const bool plain_difference =
        !limit && !exact_ && comparison.strays.empty() && !comparison.non_finite_differs();
    if (plain_difference && tensor.sample().role() == trace::TENSOR_ROLE_CHOICE &&
        !comparison.identical()) {
      TensorKey margin_key = tensor.key;
      margin_key.name = trace::tensor_names::margin;
      const auto margins = compare_with_reference(b_.assembly.find(margin_key), false);
      const double score_error = judge_.has_parted(tensor)
                                     ? std::numeric_limits<double>::infinity()
                                     : judge_.worst_input(tensor).error *
                                           largest_possible_score(*comparison.a, a_.assembly) *
                                           (judge_.drifted() ? 4 : 1);
      if (auto flips =
              routing_.examine(b_, comparison, margins ? &*margins : nullptr, score_error)) {
        bug = std::move(flips->bug);
        if (tensor.key.recompute_pass == 0) result_.flipped_tokens += flips->flipped;
        // A flipped token's rows are replaced by unrelated ones.
        const double error = std::sqrt(2.0 * static_cast<double>(flips->flipped) /
                                       static_cast<double>(flips->tokens));
        flipped_sites_[{tensor.key.site, tensor.key.recompute_pass}] = error;
        return judge_.excuse(tensor.key, error);
      }
    }
    // A margin is a small difference of two scores, recorded only to judge the choices by.
    if (plain_difference && tensor.key.name == trace::tensor_names::margin)
      return judge_.excuse(tensor.key, 0);
    if (plain_difference && routing_.any_flip() && follows_from_flips(tensor)) {
      note_excused(comparison);
      return judge_.excuse(tensor.key, comparison.error);
    }
    const bool gated = has_passed_gates(*comparison.a, a_.assembly);
    const bool suspect = judge_.drifted()
                             ? may_have_even_factor(comparison, gross_factor)
                             : routing_.any_flip() || may_have_even_factor(comparison, 0);
    const bool look_closer = gated || (is_activation(tensor) && suspect);
    const auto profiled = look_closer ? compare_with_reference(&tensor, true) : std::nullopt;
    const auto flips_here = flipped_sites_.find({tensor.key.site, tensor.key.recompute_pass});
    return judge_.judge(profiled ? *profiled : comparison,
                        {.limit = limit,
                         .noise = noise_of(*comparison.a),
                         .flip_error = flips_here == flipped_sites_.end() ? 0 : flips_here->second,
                         .conditioning = conditioning_of(comparison, a_.assembly),
                         .gated = gated,
                         .dominant_token = has_dominant_token(tensor),
                         .routing = &routing_});
  }

  // For a tensor that has passed.
  void raise_doubts(const Comparison& comparison, const Judgement& judgement) {
    const WholeTensor& tensor = *comparison.b;
    const Place place = place_of(tensor.key, b_.step.number);
    if (judgement.sudden) doubts_.beyond_drift(place, judgement.error, judgement.input_error);
    if (judgement.beyond_flips) {
      Place origin = origin_of(tensor.shards.front().first());
      origin.microbatch.reset();
      const auto [error, input_error] = *judgement.beyond_flips;
      doubts_.beyond_flips(std::move(origin), error, input_error);
    }
    // Among flips, `Routing` looks at single tokens.
    if (!is_activation(tensor) || judge_.drifted() || routing_.any_flip()) return;
    auto spot = spots_.see(comparison, place);
    if (!spot || overrides_.limit_for(tensor.key.site, tensor.key.name)) return;
    // These put their ordinary rounding on single tokens.
    const bool spotty = holds_attention(tensor) || has_dominant_token(*comparison.a) ||
                        has_passed_gates(*comparison.a, a_.assembly);
    if (!spotty) doubts_.add(std::move(*spot));
  }

  void note_excused(const Comparison& comparison) {
    const WholeTensor& tensor = *comparison.b;
    if (judge_.has_parted(tensor) || tensor.key.reduction == trace::REDUCTION_AFTER) return;
    std::string site = tensor.key.site;
    double input_error = judge_.worst_input(tensor).error;
    // Among modules, each expert is a site of its own, beside its router.
    for (const auto& [router, error] : flipped_sites_) {
      const std::string layer(prefix_of_siblings(router.first));
      if (!hooked_ || !tensor.key.site.starts_with(layer)) continue;
      site = layer.empty() ? router.first : layer.substr(0, layer.size() - 1);
      input_error = std::max(input_error, error);
    }
    doubts_.note_excused(site, comparison, input_error);
  }

  // One flip can be most of the gradient of a router, or of an expert that got few tokens.
  [[nodiscard]] bool follows_from_flips(const WholeTensor& tensor) const {
    if (tensor.sample().role() != trace::TENSOR_ROLE_PARAMETER_GRADIENT) return false;
    if (hooked_) {
      return std::ranges::any_of(flipped_sites_, [&](const auto& router) {
        return tensor.key.site.starts_with(prefix_of_siblings(router.first.first));
      });
    }
    return std::ranges::any_of(tensor.inputs, [&](const TensorKey& key) {
      const WholeTensor& input = *b_.assembly.find(key);
      return input.sample().role() == trace::TENSOR_ROLE_CHOICE || has_copies_of_tokens(input);
    });
  }

  void note_agreement(const WholeTensor& tensor, const Judgement& judgement) {
    const Place place = place_of(tensor.key, b_.step.number);
    result_.tensors.push_back({place, judgement.error, judgement.allowed});
    const trace::TensorRole role = tensor.sample().role();
    if (role == trace::TENSOR_ROLE_ACTIVATION) {
      allowances_.push_back(std::min({judgement.allowed, judgement.allowed_factor, 1.0}));
    }
    // Adam's updates are far noisier than what they do to the weights.
    if (role == trace::TENSOR_ROLE_UPDATE || role == trace::TENSOR_ROLE_CHOICE ||
        judgement.error <= result_.agreement.worst_error) {
      return;
    }
    result_.agreement.worst_error = judgement.error;
    result_.agreement.worst_tensor = place.site + " " + place.tensor;
  }

  // The nearest tensors made from this one that have row projections.
  [[nodiscard]] std::vector<Comparison> descendants(size_t index) const {
    std::set<TensorKey> reached{order_[index]->key};
    std::vector<Comparison> comparisons;
    for (size_t i = index + 1; i < order_.size() && comparisons.size() < 2; ++i) {
      const WholeTensor& tensor = *order_[i];
      if (std::ranges::none_of(tensor.inputs,
                               [&](const TensorKey& key) { return reached.contains(key); }))
        continue;
      reached.insert(tensor.key);
      if (tensor.sample().fingerprint().row_projections().empty()) continue;
      if (auto comparison = compare_with_reference(&tensor, true))
        comparisons.push_back(std::move(*comparison));
    }
    return comparisons;
  }

  const StepView& a_;
  const StepView& b_;
  const StepView* noise_;
  Pairing pairing_;
  const Overrides& overrides_;
  Judge& judge_;
  bool exact_;
  bool hooked_;
  bool holes_;
  std::vector<const WholeTensor*> order_;
  Routing routing_{!hooked_};
  Spots spots_;
  std::map<std::pair<std::string, uint32_t>, double> flipped_sites_;
  bool skipped_ = a_.step.metric(trace::metric_names::skipped) == 1 ||
                  b_.step.metric(trace::metric_names::skipped) == 1;
  Doubts doubts_{b_.step.number, hooked_};
  std::set<TensorKey> overflowed_;
  std::set<TensorKey> wrong_;
  // As `result_.divergences`.
  std::vector<std::pair<const WholeTensor*, const Judgement*>> diverged_;
  ComparedPieces compared_;  // only if there are holes
  std::vector<double> allowances_;
  int64_t compared_activations_ = 0;
  bool compared_gradients_ = false;
  bool unplaced_weights_ = false;
  StepResult result_;
};

}  // namespace

const WholeTensor* counterpart(const Assembly& reference, const TensorKey& key) {
  if (const WholeTensor* same = reference.find(key)) return same;
  TensorKey other = plain(key);
  for (const auto side :
       {key.reduction, trace::REDUCTION_NONE, trace::REDUCTION_AFTER, trace::REDUCTION_BEFORE}) {
    other.reduction = side;
    if (const WholeTensor* found = reference.find(other)) return found;
  }
  return nullptr;
}

StepResult StepDiff::compare_step(const StepView& a, const StepView& b, const StepView* noise,
                                  const Circumstances& circumstances, Pairing pairing) {
  judge_.begin_step(circumstances);
  pairing.whole = pairing.whole && a.step.finished() && b.step.finished();
  return Pass(a, b, noise, pairing, overrides_, judge_, circumstances).run();
}

}  // namespace rankscope::analysis
