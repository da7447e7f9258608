// Bug, or rounding? Judges each tensor by the error that its operation adds to that of its inputs.
// docs/diff.md gives the model and the measurements behind its constants.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "viewer/diff/measure/comparison.h"
#include "viewer/diff/noise/routing.h"

namespace rankscope::analysis {

// Runs whose healthy tensors differ by this much have gone separate ways.
inline constexpr double blinding_error = 0.25;
// In drifted runs, an even factor is in doubt from here on.
inline constexpr double gross_factor = 0.15;

enum class Symptom {
  none,
  non_finite,  // finite in one run only
  replicas,    // copies within b differ
  bits,        // had to be identical
  distance,    // further apart than rounding explains
  factor,      // a common factor, though below the noise
  spot,        // a few tokens are far off, though the whole is within the noise
};

struct Judgement {
  Symptom symptom = Symptom::none;
  double error = 0;
  double allowed = 0;
  double input_error = 0;
  // The largest error of any activation that it was made from, however indirectly.
  double upstream_error = 0;
  // The same two for the tokens that kept their experts.
  double steady_error = 0;
  double steady_upstream_error = 0;
  // The largest common factor, minus 1, that the tensor is known to carry on any rank.
  double factor = 0;
  // The same without regard to chance.
  double apparent_factor = 0;
  double allowed_factor = 0;
  // For a spot: the keys of its tokens.
  std::vector<int64_t> tokens;
  // Of the coarsest dtype that went into it.
  double epsilon = 0;
  // The runs' weights no longer agree in every bit.
  bool drifted = false;
  // It passes only because drift has a long tail, and stands far out from all that came before.
  bool sudden = false;
  // Its error and its inputs', if it passes only by the limits that flips elsewhere have widened.
  std::optional<std::pair<double, double>> beyond_flips;
};

struct Circumstances {
  bool exact = false;
  // Both runs start here, so their weights must agree.
  bool first_step = false;
  // One run starts here, from a checkpoint, and the other has come through the steps before.
  bool resumed = false;
  // A filter hides tensors, so the recorded inputs of an operation are not all of them.
  bool sparse = false;
  // Recorded by hooks on a framework's modules: weights only after each step, and no updates.
  bool hooked = false;
  // Either trace lacks ranks or records.
  bool holes = false;
};

// What else is known about one tensor.
struct Hints {
  // The user's own allowance, which replaces the model's.
  std::optional<double> limit;
  // Its error in a rerun with nudged inputs, which calibrates the allowance.
  std::optional<double> noise;
  // What harmless flips in its own operation add to its error.
  double flip_error = 0;
  // How much more than usual its operation can magnify an error; at least 1.
  double conditioning = 1;
  // As `has_passed_gates` and `has_dominant_token` say.
  bool gated = false;
  bool dominant_token = false;
  const Routing* routing = nullptr;
};

class Judge {
 public:
  void begin_step(const Circumstances& circumstances);

  // Tensors come in execution order.
  const Judgement& judge(const Comparison& comparison, const Hints& hints);

  // Notes a tensor that is excused, and the error that it passes on.
  const Judgement& excuse(const TensorKey& key, double error);

  // Notes a tensor that cannot be compared, with the error that healthy ones reach in its dtype.
  void assume_healthy(const WholeTensor& tensor);

  // The runs have drifted so far apart by this tensor that distances prove nothing.
  [[nodiscard]] bool has_parted(const WholeTensor& tensor) const;
  [[nodiscard]] bool drifted() const { return drifted_; }

  // The largest of each figure over the tensor's inputs.
  [[nodiscard]] Judgement worst_input(const WholeTensor& tensor) const;

 private:
  [[nodiscard]] double allowance(const Comparison& comparison, const Judgement& inputs,
                                 const Hints& hints);
  [[nodiscard]] double factor_allowance(const WholeTensor& tensor, const Judgement& inputs,
                                        const Hints& hints) const;
  [[nodiscard]] double update_allowance(const WholeTensor& tensor, double gradient_error);
  [[nodiscard]] double stepped_weight_allowance(const Comparison& comparison);
  [[nodiscard]] double usual_error(const Comparison& comparison, const Judgement& inputs) const;
  [[nodiscard]] bool is_sudden(const Comparison& comparison, const Judgement& inputs,
                               const Hints& hints) const;
  void judge_beside_flips(const Comparison& comparison, const Judgement& inputs, const Hints& hints,
                          Judgement& result) const;
  [[nodiscard]] bool is_wild(const WholeTensor& tensor) const;
  [[nodiscard]] double drift_seen(const WholeTensor& tensor) const;

  Circumstances circumstances_;
  std::map<TensorKey, Judgement> current_;
  std::map<TensorKey, Judgement> previous_;
  // The worst gradient error that has gone into each update's moments.
  std::map<TensorKey, double> moment_errors_;
  // Each weight of a as it was last seen, by site and name, and its error then.
  std::map<std::pair<std::string, std::string>, std::pair<Sketch, double>> weights_;
  Judgement worst_so_far_;
  bool weights_differ_ = false;
  bool drifted_ = false;
  bool drifted_before_ = false;
  // The worst error of a forward and of a backward tensor, in this step and in the one before.
  std::array<double, 2> worst_errors_{};
  std::array<double, 2> previous_worst_errors_{};
};

}  // namespace rankscope::analysis
