// The past sizes of a run's activations, gradients and weights, in constant memory.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// The natural logarithm of a piece's root mean square. Nothing if that says nothing about it.
std::optional<double> level_of(const Event& piece);

// One tensor's level, which is that of its largest piece.
struct Track {
  static constexpr int64_t memory = 256;  // steps

  const WholeTensor* tensor = nullptr;  // in the current step, or null
  std::optional<double> level;          // in the current step
  double lowest = 0;                    // the level of its smallest piece
  double usual = 0;                     // a moving average, without the current step
  double noise = 0;                     // the same of the change from step to step
  int64_t steps = 0;
  std::array<float, memory> past{};
  bool was_alive = false;
  std::optional<int64_t> dead_since;
  int depth = 0;

  [[nodiscard]] bool is_settled() const;
  // How many earlier levels are known.
  [[nodiscard]] int64_t depth_of_past() const { return std::min(steps, memory); }
  // The level that many steps before the current one.
  [[nodiscard]] double earlier(int64_t count) const {
    return count == 0 ? level.value_or(usual) : past[(steps - count) % memory];
  }
};

class Sizes {
 public:
  // `is_new` says that the assembly is another than in the last call.
  void measure(const StepView& view, bool is_new);
  // Makes the measured step a part of the past.
  void absorb();

  // Those of the current step, in execution order.
  [[nodiscard]] const std::vector<Track*>& current() const { return current_; }
  [[nodiscard]] const Track* find(const TensorKey& key) const;
  // The first activation that has been zero for long, up to the end, and once was not.
  [[nodiscard]] std::optional<Finding> find_dead_layer() const;

 private:
  std::map<TensorKey, Track> tracks_;
  std::vector<Track*> current_;
  int64_t step_ = 0;
};

}  // namespace rankscope::analysis
