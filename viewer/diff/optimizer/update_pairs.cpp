#include "viewer/diff/optimizer/update_pairs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/measure/scaling.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

constexpr char optimizer_site[] = "optimizer";

std::map<std::string, Update> updates_by_name(const Assembly& assembly) {
  std::map<std::string, Update> updates;
  for (Update& update : updates_of(assembly)) {
    std::string name = update.full_name();
    updates.emplace(std::move(name), std::move(update));
  }
  return updates;
}

const Judgement* judgement_of(const Judgements& judgements, const WholeTensor* tensor) {
  const auto found = judgements.find(tensor);
  return found == judgements.end() ? nullptr : found->second;
}

// Before anything that the optimizer made.
uint64_t time_of_first_update(const StepView& view, const std::map<std::string, Update>& updates) {
  uint64_t time = UINT64_MAX;
  for (const auto& [name, update] : updates) {
    const WholeTensor* first = update.received != nullptr ? update.received : update.result;
    if (first == nullptr) continue;
    for (const Event& piece : first->copies()) {
      const Record* start = piece.operation() != nullptr ? piece.operation() : piece.record;
      time = std::min(time, view.causality.time_of({piece.rank_step, start}));
    }
  }
  return time;
}

}  // namespace

void Affected::add(const Update& weight, const Ranks& more) {
  weights.push_back(&weight);
  add_ranks(ranks, more);
}

UpdatePairs::UpdatePairs(const StepPair& pair, const Circumstances& given,
                         const Overrides& overrides, const Judgements& judgements,
                         UpdateMemory& memory)
    : steps(pair),
      circumstances(given),
      a(updates_by_name(pair.a.assembly)),
      b(updates_by_name(pair.b.assembly)) {
  double errors = 0;
  double norms = 0;
  for (const auto& [name, own] : b) {
    const auto reference = a.find(name);
    if (reference == a.end()) continue;
    WeightMemory& remembered = memory.weights[name];
    const Judgement* gradient = judgement_of(judgements, summed_gradient(own));
    if (gradient != nullptr && std::isfinite(gradient->error)) {
      errors += std::pow(gradient->error * gradient->norm, 2);
      norms += std::pow(gradient->norm, 2);
    }
    // Without a placement, one name may be that of different layers.
    if (own.result == nullptr || reference->second.result == nullptr ||
        !pair.pairing.can_relate(*reference->second.result, *own.result) ||
        overrides.limit_for(own.result->key.site, own.result->key.name))
      continue;
    pairs.push_back(
        {reference->second, own, gradient, judgement_of(judgements, own.result), remembered});
  }
  if (norms > 0) gradient_error = std::sqrt(errors / norms);
}

Clue UpdatePairs::clue(Kind kind, const Affected& affected) const {
  constexpr size_t most_names = 4;
  Clue made{
      {.kind = kind,
       .ranks = affected.ranks,
       .place = {.step = steps.b.step.number, .phase = Phase::optimizer, .site = optimizer_site}},
      time_of_first_update(steps.b, b)};
  Finding& finding = made.finding;
  const Update& first = *affected.weights.front();
  if (affected.weights.size() == 1 || affected.weights.size() < pairs.size())
    std::tie(finding.place.site, finding.place.tensor) = std::pair(first.site, first.name);
  std::vector<std::string> names;
  for (const Update* weight : affected.weights | std::views::take(most_names))
    names.push_back(weight->full_name());
  const int64_t count = std::ssize(affected.weights);
  finding.details = {fmt::format("That concerns {}: {}{}.", counted(count, "weight"),
                                 fmt::join(names, ", "),
                                 count > std::ssize(names) ? " and others" : "")};
  finding.evidence = {{"weights", count}, {"first_weights", names}};
  return made;
}

std::string UpdatePairs::name_b(const Affected& affected) const {
  const bool on_all = std::ranges::all_of(affected.weights, [&](const Update* weight) {
    return weight->result == nullptr || without(weight->result->holders(), affected.ranks).empty();
  });
  return on_all || affected.ranks.empty() ? "B" : "B on " + name_ranks(affected.ranks);
}

std::string optimizer_of(const Update& update) {
  if (update.result == nullptr) return {};
  // A sharded optimizer holds a weight on some ranks only.
  std::string found;
  for (const Event& piece : update.result->copies()) {
    if (const auto name = find_value(settings_of(piece), trace::scope_keys::optimizer))
      found = text_of(*name);
    if (!found.empty() && found != trace::scope_keys::no_optimizer) break;
  }
  return found;
}

bool has_optimizer(const Update& update) {
  const std::string name = optimizer_of(update);
  return !name.empty() && name != trace::scope_keys::no_optimizer;
}

std::optional<double> number_in(const Attributes& settings, std::string_view key) {
  const std::optional<Value> value = find_value(settings, key);
  if (const auto* real = value ? std::get_if<double>(&*value) : nullptr) return *real;
  if (const auto* integer = value ? std::get_if<int64_t>(&*value) : nullptr)
    return static_cast<double>(*integer);
  return std::nullopt;
}

std::pair<std::string, std::string> tell_apart(double a, double b) {
  constexpr int most_digits = 9;
  for (int digits = 3;; ++digits) {
    std::pair texts(fmt::format("{:.{}g}", a, digits), fmt::format("{:.{}g}", b, digits));
    if (texts.first != texts.second || digits == most_digits) return texts;
  }
}

}  // namespace rankscope::analysis
