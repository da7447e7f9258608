// What a checkpoint has to carry over, as each step of a run shows it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "viewer/model/sketch.h"
#include "viewer/model/step_view.h"

namespace rankscope::resume {

// Where a step stands in the data and in the schedule.
struct Position {
  int64_t step = 0;
  // A hash that depends neither on the layout nor on the order of the samples.
  std::optional<uint64_t> batch;
  std::optional<double> rate;
};

// What the optimizer holds for one weight after an update.
struct State {
  analysis::Place place;
  std::string optimizer;
  std::optional<double> update_number;
  // The norm of the first moment or momentum, and the share of it that the next update keeps.
  double moment = 0;
  double moment_decay = 0;
  // The norm of what that holds besides this step's gradient.
  std::optional<double> remembered;
  // The second moment's elements added up.
  std::optional<double> squares;
  double squares_decay = 0;
};

// By site and name.
using Sketches = std::map<std::string, analysis::Sketch>;

struct Snapshot : Position {
  // The weights as the step begins and as it ends, as far as it shows them.
  Sketches before;
  Sketches after;
  std::map<std::string, State> states;   // empty if nothing was updated
  std::optional<int64_t> update_number;  // the highest
  analysis::Place batch_place;
  std::map<int64_t, double> random_states;  // by rank
};

// Loads steps as they are asked for.
class Track {
 public:
  // `name` is for messages: "A", or "attempt 1".
  Track(const analysis::Run& run, std::string name) : run_(run.lean()), name_(std::move(name)) {}

  [[nodiscard]] const analysis::Run& run() const { return run_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has(int64_t step) const;
  // The run must have a step.
  [[nodiscard]] int64_t first_step() const { return run_.steps().front(); }

  // Empty for a step that the run lacks.
  const Snapshot& at(int64_t step);
  // As the step begins, which may be the one after the last.
  const Sketches& weights_at(int64_t step);

  // These two spare it loading a step that the caller has loaded.
  void keep(const analysis::StepView& view);
  void keep_position(const analysis::StepView& view);
  // Frees all snapshots but the first step's.
  void forget();

  // Its first step is that step of the earlier run, which must outlive this.
  void continue_from(Track& earlier, int64_t step) {
    earlier_ = &earlier;
    step_in_earlier_ = step;
  }

  struct Past {
    const Track* track = nullptr;
    Position position;
  };
  // Every step that led up to this one, in order, also in the runs that this run continues.
  std::vector<Past> past(int64_t step);

 private:
  analysis::Run run_;
  std::string name_;
  std::map<int64_t, Snapshot> snapshots_;
  std::vector<Position> positions_;  // of the first of the run's steps
  Track* earlier_ = nullptr;
  int64_t step_in_earlier_ = 0;
};

// The upper quartile of the weights' relative distances, so that a few which were loaded wrongly do
// not hide where the others came from. Infinite if there is none in common.
double distance(const Sketches& a, const Sketches& b);

}  // namespace rankscope::resume
