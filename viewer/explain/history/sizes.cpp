#include "viewer/explain/history/sizes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/explain/history/window.h"
#include "viewer/model/sketch.h"

namespace rankscope::analysis {
namespace {

// Fewer elements vary too much, and are mostly losses.
constexpr uint64_t fewest_elements = 16;

bool is_tracked(const WholeTensor& tensor) {
  const TensorKey& key = tensor.key;
  const trace::TensorRole role = role_of(tensor);
  if (epsilon_of(tensor.sample().dtype()) == 0 || key.recompute_pass != 0 ||
      key.name.starts_with(trace::tensor_names::evaluation) ||
      key.name == trace::tensor_names::margin || key.name == trace::tensor_names::token_losses)
    return false;
  return is_activation(tensor) || role == trace::TENSOR_ROLE_DATA ||
         (role == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
          key.reduction == trace::REDUCTION_BEFORE);
}

// Several elements sit at one huge negative value, as where a mask was added.
bool is_masked(const trace::Fingerprint& print) {
  return print.min() <= -1e4 && print.max() < -print.min() / 100 &&
         print.sum() <= 1.9 * print.min();
}

void measure_track(int64_t step, Track& track) {
  track.level.reset();
  track.lowest = HUGE_VAL;
  uint64_t count = 0;
  uint64_t zeros = 0;
  for (const Shard& shard : track.tensor->shards) {
    const trace::Fingerprint& print = shard.first().fingerprint();
    count += print.count();
    zeros += print.zero_count();
    const auto level = level_of(shard.first());
    track.level = std::max(track.level, level);
    track.lowest = std::min(track.lowest, level.value_or(HUGE_VAL));
  }
  if (count < fewest_elements || role_of(*track.tensor) != trace::TENSOR_ROLE_ACTIVATION) return;
  track.was_alive |= 10 * (count - zeros) > count;
  if (200 * (count - zeros) > count) {
    track.dead_since.reset();
  } else if (!track.dead_since) {
    track.dead_since = step;
  }
}

}  // namespace

std::optional<double> level_of(const Event& piece) {
  const trace::Fingerprint& print = piece.fingerprint();
  if (print.count() < fewest_elements || is_masked(print)) return std::nullopt;
  const double size = std::sqrt(print.sum_of_squares() / static_cast<double>(print.count())) /
                      std::abs(scale_of(piece.tensor()));
  return size > 0 && std::isfinite(size) ? std::optional(std::log(size)) : std::nullopt;
}

bool Track::is_settled() const { return level && steps >= static_cast<int64_t>(Window::settled); }

void Sizes::measure(const StepView& view, bool is_new) {
  step_ = view.step.number;
  if (is_new) {
    for (Track* track : std::exchange(current_, {})) track->tensor = nullptr;
    for (const WholeTensor* tensor : view.assembly.in_execution_order()) {
      if (!is_tracked(*tensor)) continue;
      Track& track = *current_.emplace_back(&tracks_[tensor->key]);
      track.tensor = tensor;
      track.depth = tensor->depth;
    }
  }
  // The pieces of a large job lie far apart in memory. For a small one, threads cost more.
  constexpr size_t many_ranks = 16;
  if (view.step.rank_steps.size() >= many_ranks) {
    parallel_for(current_.size(), [&](size_t i) { measure_track(step_, *current_[i]); });
  } else {
    for (Track* track : current_) measure_track(step_, *track);
  }
}

void Sizes::absorb() {
  constexpr double slow = 1.0 / 16;
  for (Track* track : current_) {
    if (!track->level) continue;
    const double level = *track->level;
    if (track->steps == 0) track->usual = level;
    // One wild step must not blunt the next ones.
    const double most = track->is_settled() ? 4 * track->noise + 0.1 : HUGE_VAL;
    const double change = track->steps == 0 ? 0 : std::abs(level - track->earlier(1));
    const double weight = std::max(slow, 1.0 / static_cast<double>(track->steps + 1));
    track->usual += weight * std::clamp(level - track->usual, -most, most);
    track->noise += weight * (std::min(change, most) - track->noise);
    track->past[track->steps++ % Track::memory] = static_cast<float>(level);
  }
}

const Track* Sizes::find(const TensorKey& key) const {
  const auto found = tracks_.find(key);
  return found == tracks_.end() || found->second.tensor == nullptr ? nullptr : &found->second;
}

std::optional<Finding> Sizes::find_dead_layer() const {
  constexpr int64_t lasting = 20;
  const std::pair<const TensorKey, Track>* first = nullptr;
  const auto order = [](const Track& track) { return std::pair(track.dead_since, track.depth); };
  for (const auto& entry : tracks_) {
    const Track& track = entry.second;
    if (track.tensor == nullptr || !track.was_alive ||
        step_ - track.dead_since.value_or(step_) < lasting)
      continue;
    if (first == nullptr || order(track) < order(first->second)) first = &entry;
  }
  if (first == nullptr) return std::nullopt;
  const auto& [key, track] = *first;
  return Finding{
      .kind = Kind::spike,
      .severity = Severity::warning,
      .confidence = Confidence::likely,
      .place = place_of(key, *track.dead_since),
      .message = fmt::format("{} has died: its {} is zero, or all but, from step {} to the end",
                             key.site, key.name, *track.dead_since),
      .evidence = {{"cause", "dead"}},
      .advice =
          "No gradient passes there any more. Lower the learning rate, or use an "
          "activation that has a slope below zero."};
}

}  // namespace rankscope::analysis
