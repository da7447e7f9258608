// Follows each weight through a run: whether it gets gradients, and whether updates move it.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "viewer/model/sketch.h"
#include "viewer/model/step_view.h"
#include "viewer/model/updates.h"

namespace rankscope::analysis {

// How far one update took all weights.
struct Movement {
  int64_t step = 0;
  double distance = 0;
  std::string furthest;  // the site that moved most
};

class WeightProgress {
 public:
  // The trainer's weights show an update only in the step after it.
  std::optional<Movement> add_step(const StepView& view, std::span<const Update> updates);
  [[nodiscard]] std::vector<Finding> conclude(const Run& run) const;

 private:
  // What an update was given. The next record of the weight shows what came of it.
  struct Push {
    int64_t step = 0;
    bool should_move = false;
    double squares = 0;  // of the change that the optimizer computed, if that is known
  };
  struct Weight {
    Place place;  // of its first update
    double elements = 0;
    trace::DType dtype = trace::DTYPE_UNKNOWN;
    int64_t steps = 0;
    int64_t gradients = 0;
    int64_t non_zero_gradients = 0;
    int64_t pushes = 0;
    bool is_called = false;
    bool is_held = false;
    bool is_left_out = false;
    bool moved = false;
    double due_squares = 0;
    double moved_squares = 0;  // in the same steps
    std::optional<uint64_t> hash;
    int64_t seen_in = 0;
    Sketch sketch;
    std::optional<Push> push;

    // They are larger than the gaps between its dtype's values.
    [[nodiscard]] bool can_resolve_updates() const {
      const double epsilon = epsilon_of(dtype);
      return due_squares > epsilon * epsilon * squared_norm(sketch) * static_cast<double>(pushes);
    }
  };
  struct Group;

  static void note_update(const StepView& view, const Update& update, Weight& weight);
  static double note_weight(int64_t step, const WholeTensor& tensor, Weight& weight);
  template <typename Test>
  [[nodiscard]] Group select(const Test& test) const;
  [[nodiscard]] std::optional<Finding> find_no_step(const Run& run) const;
  void find_no_gradient(std::vector<Finding>& findings) const;
  void find_no_movement(std::vector<Finding>& findings) const;
  [[nodiscard]] std::optional<Finding> find_rounding() const;

  std::map<std::pair<std::string, std::string>, Weight> weights_;
  int64_t steps_with_rate_ = 0;
  double highest_rate_ = 0;
  bool is_warming_up_ = false;
  bool has_skipped_ = false;
  int64_t idle_passes_ = 0;  // backward passes in steps without an update
};

}  // namespace rankscope::analysis
