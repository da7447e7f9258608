#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/measure/factors.h"
#include "viewer/diff/measure/scaling.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/optimizer/inputs.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

// Clipping by hand may leave out the 1e-6 that PyTorch adds to the norm.
constexpr double least_tolerance = 1e-4;

// What each run has multiplied a weight's gradient by.
struct Factors {
  double a = 1;
  Scaling b;
};

bool is_whole(const WholeTensor* tensor) {
  return tensor != nullptr && !tensor->is_local() && !tensor->has_terms();
}

// The factor that a run put on the gradient before it recorded the sum of the terms.
double hidden_factor(const Update& update) {
  const auto ratio = ratio_of(update.terms, update.reduced);
  return ratio && ratio->rest < 0.1 && std::abs(ratio->factor - 1) > ratio->rest + least_tolerance
             ? ratio->factor
             : 1;
}

std::optional<Factors> factors_of(const UpdatePair& pair) {
  const std::optional<Scaling> a = scaling_of(pair.a);
  const std::optional<Scaling> b = scaling_of(pair.b);
  if (!a || !b || pair.gradient == nullptr) return std::nullopt;
  Factors factors{a->whole, *b};
  // b's only term was compared with a's terms, and nothing with their sum.
  if (pair.b.reduced == nullptr && pair.a.reduced != nullptr && is_whole(pair.a.reduced))
    factors.a *= root_mean_square(*pair.a.reduced) / root_mean_square(*pair.b.terms);
  return factors;
}

double epsilon_of_gradient(const Update& update) {
  return epsilon_of(update.gradient()->sample().dtype());
}

// A norm's error is at most that of the tensor, and the sum of its squares rounds too.
double tolerance_of(const UpdatePairs& updates, const UpdatePair& pair, double longest) {
  const double epsilon = std::max(epsilon_of_gradient(pair.a), epsilon_of_gradient(pair.b));
  return 2 * (updates.gradient_error + pair.gradient->error + epsilon) + least_tolerance +
         4 * FLT_EPSILON * std::sqrt(longest);
}

double longest_gradient(const UpdatePairs& updates) {
  uint64_t longest = 0;
  for (const UpdatePair& pair : updates.pairs) {
    for (const Update* update : {&pair.a, &pair.b})
      longest = std::max(longest, update->result->first().fingerprint().count());
  }
  return static_cast<double>(longest);
}

bool differ(double a, double b, double tolerance) {
  return std::abs(a - b) > tolerance * std::max(a, b);
}

// Nothing unless both runs state theirs, and they differ.
std::optional<std::pair<double, double>> differing_limits(const StepPair& steps) {
  const auto a = steps.a.step.metric(trace::metric_names::max_grad_norm);
  const auto b = steps.b.step.metric(trace::metric_names::max_grad_norm);
  return a && b && differ(*a, *b, 1e-6) ? std::optional(std::pair(*a, *b)) : std::nullopt;
}

// `in_b` holds the factors of the ranks at fault, which are known to the relative `precision`.
Clue describe(const UpdatePairs& updates, const Affected& affected, double in_a,
              const std::map<int64_t, double>& in_b, double precision) {
  constexpr size_t most_ranks = 4;
  std::vector<double> factors;
  for (const auto& [rank, factor] : in_b) factors.push_back(factor);
  const auto [least, most] = std::ranges::minmax(factors);
  const bool uneven = differ(least, most, precision + least_tolerance);
  auto [text_a, text_b] = tell_apart(in_a, factors.front());
  if (uneven) {
    const auto [from, to] = tell_apart(least, most);
    text_b = from + " to " + to;
  }

  Clue clue = updates.clue(Kind::divergence, affected);
  Finding& finding = clue.finding;
  finding.message = fmt::format(
      "The clipping differs: the gradients are scaled by {} in A and by {} in {}{}", text_a, text_b,
      updates.name_b(affected), uneven ? ", depending on the rank" : "");
  finding.evidence.insert(finding.evidence.end(), {{"in_a", in_a}, {"in_b", factors}});
  finding.advice =
      "Check that both runs clip, to the same norm, over the same weights, after unscaling, and "
      "that nothing else scales the gradients before the update.";
  if (uneven) {
    std::vector<std::string> ranks;
    for (const auto& [rank, factor] : in_b | std::views::take(most_ranks))
      ranks.push_back(fmt::format("{:.4g} on rank {}", factor, rank));
    finding.details.push_back(fmt::format("B's factor is {}.", fmt::join(ranks, ", ")));
    finding.advice =
        "Each rank seems to clip by the norm of its own part. Sum the squares over all shards and "
        "stages first.";
  }
  if (const auto limits = differing_limits(updates.steps)) {
    const auto [a, b] = tell_apart(limits->first, limits->second);
    finding.details.push_back(
        fmt::format("The largest norm allowed is {} in A and {} in B.", a, b));
  }
  return clue;
}

}  // namespace

std::optional<Clue> compare_clipping(const UpdatePairs& updates) {
  const double longest = longest_gradient(updates);
  const bool limits_differ = differing_limits(updates.steps).has_value();
  Affected affected;
  double in_a = 1;
  std::map<int64_t, double> in_b;
  for (const UpdatePair& pair : updates.pairs) {
    const std::optional<Factors> factors = factors_of(pair);
    if (!factors) continue;
    // Other limits need no margin for noise, once one of them is reached.
    const bool limited =
        limits_differ && factors->b.whole < 1 - least_tolerance && factors->a < 1 - least_tolerance;
    const double tolerance = limited ? -1 : tolerance_of(updates, pair, longest);
    // Clipping by value rightly scales each shard by another factor.
    if (!differ(factors->a, factors->b.whole, tolerance) &&
        !(pair.result_is_wrong() && pair.b.result->shards.size() == 1))
      continue;
    Ranks ranks;
    for (const auto& [rank, factor] : factors->b.by_rank) {
      if (!differ(factors->a, factor, tolerance)) continue;
      ranks.push_back(rank);
      in_b.try_emplace(rank, factor);
    }
    if (ranks.empty()) continue;
    if (affected.empty()) in_a = factors->a;
    affected.add(pair.b, ranks);
  }
  if (affected.empty()) return std::nullopt;
  return describe(updates, affected, in_a, in_b, epsilon_of_gradient(*affected.weights.front()));
}

bool may_be_clipped(const UpdatePair& pair) {
  return std::ranges::any_of(std::array{&pair.a, &pair.b}, [](const Update* update) {
    // Its operation reads a norm if clip_grad_norm_ was called.
    return update->reduced != nullptr && update->received != nullptr &&
           std::ranges::count(update->received->inputs, Phase::optimizer, &TensorKey::phase) == 0;
  });
}

std::optional<Clue> explain_by_clipping(const UpdatePairs& updates) {
  std::vector<Part> parts;
  Affected affected;
  std::vector<double> in_a;
  double allowed = 0;
  size_t wrong = 0;
  for (const UpdatePair& pair : updates.pairs) {
    if (pair.gradient == nullptr || !is_whole(pair.a.received) || !is_whole(pair.b.received))
      continue;
    std::optional<Comparison> received = updates.steps.measure(pair.b.received, true);
    const std::optional<Scaling> own = scaling_of(pair.a);
    if (!received || !own || !received->odd_replicas.empty()) continue;
    in_a.push_back(is_unscaled(own->whole) ? hidden_factor(pair.a) : own->whole);
    const double tolerance = std::max(pair.gradient->tolerance, least_tolerance);
    if (!(tolerance < 1)) continue;
    for (const Part& part : received->parts)
      allowed += tolerance * tolerance * squared_norm(part.b.sketch);
    std::ranges::move(received->parts, std::back_inserter(parts));
    wrong += pair.gradient->symptom != Symptom::none ? 1 : 0;
    affected.add(pair.b, pair.b.received->holders());
  }
  // Clipping puts one factor on all of a rank's gradients.
  const std::optional<RankFit> fit = fit_ranks(parts);
  if (!fit || wrong < 2 || 3 * wrong < affected.weights.size() ||
      !(fit->squared_rest < std::min(allowed, fit->squared_error / 4)))
    return std::nullopt;
  const double factor_a = upper_median(std::move(in_a));
  std::map<int64_t, double> in_b;
  for (size_t i = 0; i < fit->ranks.size(); ++i) {
    if (std::abs(fit->shares[i]) > 4 * fit->deviations[i] + least_tolerance) {
      in_b[fit->ranks[i]] = factor_a / (1 - fit->shares[i]);
    } else {
      affected.ranks = without(affected.ranks, {fit->ranks[i]});
    }
  }
  // And it never makes them larger.
  const auto is_clipping = [](double factor) { return factor > 0 && factor < 1.02; };
  if (in_b.empty() || !is_clipping(factor_a) ||
      !std::ranges::all_of(in_b | std::views::values, is_clipping))
    return std::nullopt;
  Clue clue = describe(updates, affected, factor_a, in_b, 8 * std::ranges::max(fit->deviations));
  // Any other code that scales all gradients before the update would look the same.
  clue.finding.confidence = Confidence::likely;
  return clue;
}

}  // namespace rankscope::analysis
