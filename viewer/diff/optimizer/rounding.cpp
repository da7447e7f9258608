#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/optimizer/inputs.h"

namespace rankscope::analysis {
namespace {

// The copy of the weight to which updates are added.
const WholeTensor* kept_weight(const Update& update) {
  const WholeTensor* master = update.state_of(trace::tensor_names::master);
  return master != nullptr ? master : update.weight();
}

double epsilon_of_kept(const Update& update) {
  return epsilon_of(kept_weight(update)->sample().dtype());
}

// Other state may carry what rounding has dropped, as in Kahan's summation.
bool may_compensate(const Update& coarse, const Update& fine) {
  return std::ranges::any_of(coarse.state,
                             [&](const auto& state) { return !fine.state.contains(state.first); });
}

// Nothing if the pieces may overlap.
std::optional<Sketch> sketch_of(const WholeTensor* tensor) {
  if (tensor == nullptr || tensor->pending || (tensor->is_local() && tensor->shards.size() > 1))
    return std::nullopt;
  Sketch sum;
  for (const Shard& shard : tensor->shards) sum.add(Sketch(shard.first().tensor(), false));
  return sum;
}

// How far the update has moved the kept weight. `last` is that weight after the step before.
std::optional<double> movement_of(const Update& update, std::optional<Sketch>& last) {
  const WholeTensor* kept = kept_weight(update);
  std::optional<Sketch> before = std::exchange(last, sketch_of(kept));
  // A new master is a copy of the weight.
  if (update.before != nullptr &&
      (kept == update.result || (update.number(trace::scope_keys::update_number) == 1 &&
                                 kept->is_local() == update.before->is_local())))
    before = sketch_of(update.before);
  if (!before || !last) return std::nullopt;
  return std::sqrt(squared_distance(*last, *before));
}

struct Loss {
  bool in_b = false;
  std::string evidence;
};

// Hooks record the weight that each update leaves.
std::optional<Loss> find_measured_loss(const UpdatePair& pair, bool in_b) {
  const std::array moved = {movement_of(pair.a, pair.memory.values[0]),
                            movement_of(pair.b, pair.memory.values[1])};
  if (!moved[0] || !moved[1]) return std::nullopt;
  const double coarse = *moved[in_b ? 1 : 0];
  const double fine = *moved[in_b ? 0 : 1];
  const double resolution = 16 * FLT_EPSILON * std::sqrt(squared_norm(*pair.memory.values[0]));
  // Rounding that keeps the update on average makes it longer, and not shorter.
  if (!(coarse < fine / 2 && fine > resolution)) return std::nullopt;
  return Loss{in_b, fmt::format("{} moves {:.2g} times as far as in {}.", pair.b.full_name(),
                                coarse / fine, in_b ? "A" : "B")};
}

// The trainer records the update itself. Neighbouring values are at least epsilon / 2 apart.
std::optional<Loss> find_certain_loss(const UpdatePair& pair, bool in_b) {
  const Update& coarse = in_b ? pair.b : pair.a;
  const double share = root_mean_square(*coarse.result) / root_mean_square(*coarse.before);
  if (!(share > 0 && share < epsilon_of_kept(coarse) / 4)) return std::nullopt;
  return Loss{in_b, fmt::format("The update of {} is {:.2g} of its size, less than half the gap to "
                                "the next value.",
                                coarse.full_name(), share)};
}

std::optional<Loss> find_loss(const UpdatePair& pair) {
  // In fewer elements, and in a gradient that is mostly rounding, a shorter step may be chance.
  constexpr uint64_t fewest_elements = 16;
  if (kept_weight(pair.a) == nullptr || kept_weight(pair.b) == nullptr ||
      epsilon_of_kept(pair.a) == epsilon_of_kept(pair.b) || !has_optimizer(pair.a) ||
      !has_optimizer(pair.b))
    return std::nullopt;
  const bool in_b = epsilon_of_kept(pair.b) > epsilon_of_kept(pair.a);
  const Update& coarse = in_b ? pair.b : pair.a;
  if (epsilon_of_kept(coarse) <= FLT_EPSILON || may_compensate(coarse, in_b ? pair.a : pair.b))
    return std::nullopt;
  auto loss = role_of(*coarse.result) == trace::TENSOR_ROLE_UPDATE ? find_certain_loss(pair, in_b)
                                                                   : find_measured_loss(pair, in_b);
  const trace::Placement& placement = coarse.result->placement();
  if (pair.gradient == nullptr || pair.gradient->error > most_hidden_error ||
      whole_rows(placement) * whole_columns(placement) < fewest_elements)
    return std::nullopt;
  return loss;
}

}  // namespace

std::optional<Clue> compare_rounding(const UpdatePairs& updates) {
  Affected affected;
  std::optional<Loss> first;
  trace::DType dtype{};
  for (const UpdatePair& pair : updates.pairs) {
    const std::optional<Loss> loss = find_loss(pair);
    if (!loss || (first && first->in_b != loss->in_b)) continue;
    affected.add(pair.b, loss->in_b ? pair.b.result->holders() : Ranks());
    if (first) continue;
    first = loss;
    dtype = kept_weight(loss->in_b ? pair.b : pair.a)->sample().dtype();
  }
  if (!first) return std::nullopt;
  Clue clue = updates.clue(Kind::update, affected);
  Finding& finding = clue.finding;
  finding.message =
      fmt::format("Updates round away in {}, which keeps its weights in {} without a master copy",
                  first->in_b ? "B" : "A", name_of(dtype));
  finding.details.push_back(first->evidence);
  finding.advice = "Keep the weights or a master copy in fp32, and use 16 bits only to compute.";
  return clue;
}

}  // namespace rankscope::analysis
