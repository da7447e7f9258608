#include <fmt/format.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/diff/describe/divergence.h"
#include "viewer/diff/measure/scaling.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/optimizer/inputs.h"

namespace rankscope::analysis {
namespace {

namespace keys = trace::scope_keys;
namespace names = trace::tensor_names;

// The bounds below are strict, but their terms are estimated from sketches.
constexpr double margin = 4;
// A checkpoint may hold the state in 16 bits.
constexpr double least_error = 0.01;

constexpr char advice[] =
    "Check that the optimizer's state is saved and loaded on every rank, for the right weights, "
    "and that nothing clears it or makes a new optimizer.";

// How many updates b's state has seen on the ranks that are not where a's says they should be.
std::map<int64_t, double> wrong_counts(const UpdatePair& pair, bool starts_here) {
  std::optional<double> reference;
  for (const Event& piece : pair.a.result->copies()) {
    if (!reference) reference = number_in(settings_of(piece), keys::update_number);
  }
  std::optional<double>& extra = pair.memory.extra_updates;
  // An expert that gets a token in one run only is rightly updated in that one only.
  const bool judged = (extra || starts_here) && pair.a.gradient() != nullptr &&
                      pair.b.gradient() != nullptr && have_one_algorithm(pair);
  const double expected = extra.value_or(0);
  std::map<int64_t, double> wrong;
  for (const Event& piece : pair.b.result->copies()) {
    const auto own = number_in(settings_of(piece), keys::update_number);
    if (!own || !reference) continue;
    extra = *own - *reference;
    if (judged && extra != expected) wrong[piece.rank()] = *own;
  }
  return wrong;
}

// state' = kept * state + added * (the gradient, or its square)
struct Average {
  double kept = 0;
  double added = 0;
};

std::optional<Average> average_of(const Update& update, std::string_view kind) {
  if (kind == names::momentum_buffer) {
    const auto momentum = update.number("momentum");
    // RMSprop's is of the normalised gradient.
    return momentum && update.state.size() == 1 ? std::optional(Average{*momentum, 1})
                                                : std::nullopt;
  }
  if (kind != names::first_moment && kind != names::second_moment) return std::nullopt;
  const auto beta = update.number(kind == names::first_moment ? keys::beta1 : keys::beta2);
  return beta ? std::optional(Average{*beta, 1 - *beta}) : std::nullopt;
}

// The distance that this step's gradients can put between the runs' new terms.
double error_of_term(const UpdatePairs& updates, const UpdatePair& pair, bool squared) {
  const WholeTensor& gradient = *pair.a.gradient();
  const double factor = scaling_of(pair.a).value_or(Scaling()).whole;
  // The clipping has the error of all gradients.
  double error = factor * pair.gradient->norm *
                 (pair.gradient->error + updates.gradient_error + pair.gradient->epsilon);
  double peak = peak_of_all(gradient) * (pair.a.received == nullptr ? factor : 1);
  if (const double decay = coupled_decay(pair.a); decay != 0 && pair.result != nullptr) {
    error += decay * pair.result->norm * (pair.result->error + pair.result->epsilon);
    peak += decay * peak_of_all(*pair.a.result);
  }
  return squared ? error * (2 * peak + error) : error;
}

struct WrongState {
  const WholeTensor* tensor = nullptr;
  double error = 0;
  double allowed = 0;
};

// The relative error that the history of the gradients explains. Nothing if that is not known.
std::optional<double> allowed_error(const UpdatePairs& updates, const UpdatePair& pair,
                                    const std::string& kind, const Comparison& comparison) {
  const double epsilon = std::max(epsilon_of(comparison.a->sample().dtype()),
                                  epsilon_of(comparison.b->sample().dtype()));
  // In a run that starts here, this step's gradients stand for the earlier ones.
  const double unseen = 2 * (pair.gradient->error + updates.gradient_error);
  const auto average = have_one_algorithm(pair) ? average_of(pair.a, kind) : std::nullopt;
  // State of an unknown form can only explain a weight that is wrong.
  if (!average)
    return pair.result_is_wrong() ? std::optional(margin * margin * (unseen + epsilon))
                                  : std::nullopt;
  const auto before = pair.memory.state_errors.find(kind);
  const bool known = before != pair.memory.state_errors.end();
  if (!known && !updates.circumstances.resumed) return std::nullopt;
  const double term = error_of_term(updates, pair, kind == names::second_moment);
  return margin * (average->kept * (known ? before->second / comparison.norm : unseen) +
                   average->added * term / comparison.norm + epsilon);
}

// The one that is furthest off.
std::optional<WrongState> find_wrong_state(const UpdatePairs& updates, const UpdatePair& pair) {
  std::optional<WrongState> worst;
  std::map<std::string, double, std::less<>> errors;
  for (const auto& [kind, tensor] : pair.b.state) {
    // A master is the update's result, and moments in fp16 underflow.
    if (kind == names::master || tensor->sample().dtype() == trace::DTYPE_F16) continue;
    const std::optional<Comparison> comparison = updates.steps.measure(tensor, false);
    if (!comparison || comparison->partial || !std::isfinite(comparison->error) ||
        comparison->a->sample().dtype() == trace::DTYPE_F16)
      continue;
    errors[kind] = comparison->error * comparison->norm;
    if (pair.gradient == nullptr || pair.a.gradient() == nullptr || comparison->norm == 0) continue;
    const auto explained = allowed_error(updates, pair, kind, *comparison);
    if (!explained) continue;
    const double allowed = std::max(*explained, least_error);
    const bool is_wrong = comparison->error > allowed ||
                          (!comparison->odd_replicas.empty() && pair.result_is_wrong());
    if (is_wrong && (!worst || comparison->error / allowed > worst->error / worst->allowed))
      worst = {tensor, comparison->error, allowed};
  }
  pair.memory.state_errors = std::move(errors);
  return worst;
}

Clue describe_values(const UpdatePairs& updates, Affected affected, const WrongState& first) {
  Judgement judgement{{.error = first.error}};
  judgement.symptom = Symptom::distance;
  judgement.tolerance = first.allowed;
  const Comparison comparison = *updates.steps.measure(first.tensor, true);
  if (!comparison.odd_replicas.empty()) judgement.symptom = Symptom::replicas;
  const Finding located = describe_divergence(updates.steps.b, comparison, judgement, {}).finding;
  affected.ranks = located.ranks;
  Clue clue = updates.clue(Kind::update, affected);
  Finding& finding = clue.finding;
  finding.confidence = located.confidence;
  if (!located.candidates.empty()) add_candidates(finding, located.candidates);
  finding.message = "The optimizer's state differs, although its gradients and settings agree: " +
                    located.message;
  finding.evidence.insert(finding.evidence.end(), {{"state", first.tensor->key.name},
                                                   {"relative_error", first.error},
                                                   {"allowed_error", first.allowed}});
  finding.advice = advice;
  return clue;
}

std::optional<Clue> compare_counts(const UpdatePairs& updates) {
  Affected affected;
  std::optional<std::pair<double, double>> first;
  for (const UpdatePair& pair : updates.pairs) {
    const std::map<int64_t, double> wrong = wrong_counts(pair, updates.circumstances.resumed);
    if (wrong.empty()) continue;
    const auto ranks = wrong | std::views::keys;
    affected.add(pair.b, {ranks.begin(), ranks.end()});
    if (const auto reference = pair.a.number(keys::update_number); reference && !first)
      first = {*reference, wrong.begin()->second};
  }
  if (!first) return std::nullopt;
  Clue clue = updates.clue(Kind::update, affected);
  Finding& finding = clue.finding;
  finding.message = fmt::format(
      "The optimizer's state differs: this is its update {:.0f} in A and {:.0f} in {}{}",
      first->first, first->second, updates.name_b(affected),
      first->second == 1 ? ", so it was lost or not loaded" : "");
  finding.evidence.insert(finding.evidence.end(), {{"setting", std::string(keys::update_number)},
                                                   {"in_a", first->first},
                                                   {"in_b", first->second}});
  finding.advice = advice;
  return clue;
}

}  // namespace

std::optional<Clue> compare_state(const UpdatePairs& updates) {
  std::vector<std::optional<WrongState>> found(updates.pairs.size());
  parallel_for(found.size(),
               [&](size_t i) { found[i] = find_wrong_state(updates, updates.pairs[i]); });
  if (auto counts = compare_counts(updates)) return counts;
  Affected affected;
  const WrongState* first = nullptr;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!found[i]) continue;
    affected.add(updates.pairs[i].b, {});
    if (first == nullptr) first = &*found[i];
  }
  if (first == nullptr) return std::nullopt;
  return describe_values(updates, std::move(affected), *first);
}

}  // namespace rankscope::analysis
