#include "viewer/resume/track.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/step_parts.h"
#include "viewer/model/updates.h"

namespace rankscope::resume {
namespace {

using namespace analysis;

// Nothing says how pieces without a placement add up, so the first stands for them.
std::optional<Sketch> sketch_of(const WholeTensor* tensor) {
  if (tensor == nullptr || tensor->pending) return std::nullopt;
  Sketch sum;
  for (const Shard& shard : tensor->shards) {
    sum.add(Sketch(shard.first().tensor(), false));
    if (shard.local) break;
  }
  return sum;
}

double norm_of(const Sketch& sketch) { return std::sqrt(squared_norm(sketch)); }

// The tokens, or else the first thing that the model was given.
const WholeTensor* find_batch(const Assembly& assembly) {
  const WholeTensor* batch = nullptr;
  const auto order = [](const WholeTensor& tensor) {
    return std::tuple(tensor.key.name != trace::tensor_names::tokens,
                      !tensor.key.name.starts_with(trace::tensor_names::input), tensor.depth);
  };
  for (const auto& [key, tensor] : assembly.tensors()) {
    if (role_of(tensor) != trace::TENSOR_ROLE_DATA ||
        key.name.starts_with(trace::tensor_names::evaluation))
      continue;
    if (batch == nullptr || order(tensor) < order(*batch)) batch = &tensor;
  }
  return batch == nullptr || batch->pending ? nullptr : batch;
}

// It is compared only within one process. Zeros are left out, since they are the usual padding.
uint64_t hash_of(const WholeTensor& batch) {
  uint64_t hash = 0;
  for (const Shard& shard : batch.shards) {
    const Event& piece = shard.first();
    const auto& projections = piece.fingerprint().row_projections();
    const std::vector<int64_t> keys = row_keys(piece.placement());
    if (!has_tokens(piece.placement()) || projections.size() != std::ssize(keys)) {
      hash += piece.fingerprint().hash();
      continue;
    }
    for (int row = 0; row < projections.size(); ++row) {
      if (keys[row] < 0 || projections[row] == 0) continue;
      const std::array<double, 2> token{static_cast<double>(Token::from_key(keys[row]).position),
                                        projections[row]};
      hash += std::hash<std::string_view>()(
          {reinterpret_cast<const char*>(token.data()), sizeof(token)});
    }
  }
  return hash;
}

Position position_of(const Step& step, const Assembly& assembly) {
  const WholeTensor* batch = find_batch(assembly);
  // A step that was cut short may hold only some of its microbatches.
  const bool whole =
      step.finished() || std::ranges::any_of(assembly.tensors(), [](const auto& one) {
        return one.first.phase == Phase::optimizer;
      });
  return {step.number, batch != nullptr && whole ? std::optional(hash_of(*batch)) : std::nullopt,
          step.metric(trace::metric_names::lr)};
}

void add_moment(const Update& update, const std::optional<Sketch>& weight, State& state) {
  const WholeTensor* average = update.state_of(trace::tensor_names::first_moment);
  const bool is_average = average != nullptr;
  const auto moment =
      sketch_of(is_average ? average : update.state_of(trace::tensor_names::momentum_buffer));
  const auto decay = update.number(is_average ? trace::scope_keys::beta1 : "momentum");
  if (!moment || !decay) return;
  state.moment = norm_of(*moment);
  state.moment_decay = *decay;
  const auto gradient = sketch_of(update.gradient());
  if (!gradient) return;
  const double share = is_average ? 1 - *decay : 1;
  Sketch rest = *moment;
  rest.add(*gradient, -share * update.number(trace::scope_keys::grad_factor).value_or(1));
  state.remembered = norm_of(rest);
  if (!weight) return;
  // Some optimizers add the weight's decay to the gradient.
  rest.add(*weight, -share * update.number(trace::scope_keys::weight_decay).value_or(0));
  state.remembered = std::min(*state.remembered, norm_of(rest));
}

State state_of(const Update& update, const std::optional<Sketch>& weight, int64_t step) {
  State state{.place = {.step = step, .phase = Phase::optimizer, .site = update.site},
              .optimizer = text_of(update.setting(trace::scope_keys::optimizer).value_or("")),
              .update_number = update.number(trace::scope_keys::update_number)};
  state.place.tensor = update.name;
  add_moment(update, weight, state);
  const WholeTensor* squares = update.state_of(trace::tensor_names::second_moment);
  if (squares == nullptr || squares->pending || squares->is_local()) return state;
  state.squares = 0;
  for (const Shard& shard : squares->shards) *state.squares += shard.first().fingerprint().sum();
  state.squares_decay = update.number(trace::scope_keys::beta2).value_or(0);
  return state;
}

std::optional<Sketch> weight_after(const Update& update, const Assembly& assembly,
                                   const std::optional<Sketch>& before) {
  if (update.result == nullptr) return std::nullopt;
  if (update.result == update.weight()) {
    TensorKey changed = update.result->key;
    changed.call = 1;
    const WholeTensor* last = assembly.find(changed);
    return sketch_of(last != nullptr ? last : update.result);
  }
  std::optional<Sketch> sum = before ? sketch_of(update.result) : std::nullopt;
  if (sum) sum->add(*before);
  return sum;
}

Snapshot snapshot_of(const Step& step, const Assembly& assembly) {
  Snapshot snapshot{position_of(step, assembly)};
  if (const WholeTensor* batch = find_batch(assembly))
    snapshot.batch_place = place_of(batch->key, step.number);
  for (const RankStep& rank_step : step.rank_steps) {
    if (const auto state = rank_step.metric(trace::metric_names::random_state))
      snapshot.random_states[rank_step.rank()] = *state;
  }
  const bool skipped = step.metric(trace::metric_names::skipped).value_or(0) != 0;
  for (const Update& update : updates_of(assembly)) {
    const std::string name = update.full_name();
    const std::optional<Sketch> before = sketch_of(update.before);
    if (before) snapshot.before[name] = *before;
    if (auto after = weight_after(update, assembly, before))
      snapshot.after[name] = std::move(*after);
    if (skipped || update.result == nullptr || update.gradient() == nullptr) continue;
    const State& state = snapshot.states[name] = state_of(update, before, step.number);
    if (state.update_number >= 0 && state.update_number < 1e18) {
      snapshot.update_number =
          std::max(snapshot.update_number.value_or(0), static_cast<int64_t>(*state.update_number));
    }
  }
  return snapshot;
}

Step load_training(const Run& run, int64_t number) {
  return load_step(run, StepParts({&run}, number), StepParts::training);
}

}  // namespace

bool Track::has(int64_t step) const { return std::ranges::binary_search(run_.steps(), step); }

const Snapshot& Track::at(int64_t step) {
  const auto [entry, added] = snapshots_.try_emplace(step);
  if (added && has(step)) {
    const Step loaded = load_training(run_, step);
    entry->second = snapshot_of(loaded, Assembly(loaded));
  }
  return entry->second;
}

// Hooks record weights after each update, and the trainer as each step begins.
const Sketches& Track::weights_at(int64_t step) {
  const bool hooked = run_.header().recorded_by() == trace::RECORDED_BY_HOOKS;
  const auto recorded = [&](bool after) -> const Sketches& {
    return after ? at(step - 1).after : at(step).before;
  };
  const Sketches& weights = recorded(hooked);
  return weights.empty() ? recorded(!hooked) : weights;
}

void Track::keep(const StepView& view) {
  snapshots_.try_emplace(view.step.number, snapshot_of(view.step, view.assembly));
}

void Track::keep_position(const StepView& view) {
  const std::vector<int64_t>& steps = run_.steps();
  if (positions_.size() < steps.size() && steps[positions_.size()] == view.step.number)
    positions_.push_back(position_of(view.step, view.assembly));
}

void Track::forget() {
  std::erase_if(snapshots_, [&](const auto& entry) { return entry.first != first_step(); });
}

std::vector<Track::Past> Track::past(int64_t step) {
  std::vector<Past> past;
  if (earlier_ != nullptr) past = earlier_->past(step_in_earlier_);
  const std::vector<int64_t>& steps = run_.steps();
  StepView view(run_);
  for (size_t i = 0; i < steps.size() && steps[i] < step; ++i) {
    if (i == positions_.size()) {
      view.move_to(steps[i]);
      keep_position(view);
    }
    past.push_back({this, positions_[i]});
  }
  return past;
}

double distance(const Sketches& a, const Sketches& b) {
  std::vector<double> distances;
  for (const auto& [name, one] : a) {
    const auto other = b.find(name);
    if (other == b.end()) continue;
    const double size = std::max(squared_norm(one), squared_norm(other->second));
    const double share = size > 0 ? std::sqrt(squared_distance(one, other->second) / size) : 0;
    distances.push_back(std::isnan(share) ? HUGE_VAL : share);
  }
  if (distances.empty()) return HUGE_VAL;
  const auto quartile = distances.begin() + std::ssize(distances) * 3 / 4;
  std::ranges::nth_element(distances, quartile);
  return *quartile;
}

}  // namespace rankscope::resume
