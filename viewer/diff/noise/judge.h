// Bug, or rounding? No fixed threshold can tell: correct layouts differ by 1e-6 in fp32 and by 1e-1
// in a bf16 MoE. So each tensor is judged by the error that its operation adds to its inputs'.
//
// Two things are tested: the distance |b - a| / |a|, and a common factor on one rank or on all,
// which shows a scale error that is smaller than the distance's noise. The formulas use:
//   e  the largest relative error among the tensor's inputs
//   u  the epsilon of the coarsest dtype that went into it; u32 is that of fp32
//   c  its operation's conditioning, at least 1 (conditioning.h)
//   D  once the runs' weights differ ("drift"), the worst error of the step before; else 0
#pragma once

#include <array>
#include <map>
#include <optional>

#include "viewer/diff/noise/routing.h"

namespace rankscope::analysis {

// Once healthy tensors differ by this much, distances prove nothing.
inline constexpr double drift_limit = 0.25;
// In drifted runs, a gradient with a uniform factor above this is suspicious.
inline constexpr double gross_factor = 0.15;

enum class Symptom {
  none,
  non_finite,      // finite in one run only
  replicas,        // copies within b differ
  bits,            // had to be identical
  distance,        // further apart than rounding explains
  factor,          // a common factor, though the distance passes
  outlier_tokens,  // a few tokens are far off, though the whole passes
};

struct Judgement {
  Symptom symptom = Symptom::none;
  double error = 0;
  double tolerance = 0;
  double input_error = 0;  // e
  // The largest error of any activation that it was made from, however indirectly.
  double upstream_error = 0;
  // `error` and `upstream_error` of the tokens that kept their experts.
  double unflipped_error = 0;
  double unflipped_upstream_error = 0;
  // As `significant_factor` and `fitted_factor` measure them.
  double factor = 0;
  double fitted_factor = 0;
  double factor_tolerance = 0;
  std::vector<int64_t> tokens;  // the keys of the outliers
  double epsilon = 0;           // u
  bool drifted = false;
  // It passes only because drift has widened the tolerances, and is sudden.
  bool beyond_drift = false;
  // Its error and its inputs', if it passes only because flips have widened the tolerances.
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
  bool incomplete = false;
  // A size limit deleted the steps before this one.
  bool after_gap = false;
};

// What else is known about one tensor.
struct Hints {
  std::optional<double> limit;  // the user's own tolerance, which replaces the model's
  std::optional<double> noise;  // its error in a rerun with nudged inputs
  double flip_error = 0;        // what harmless flips in its own operation add to e
  double conditioning = 1;      // c
  bool attention = false;       // its operation mixes tokens
  // As `has_passed_gates`, `has_dominant_token` and `may_be_key_bias` say.
  bool gated = false;
  bool dominant_token = false;
  bool key_bias = false;
  const Routing* routing = nullptr;
};

class Judge {
 public:
  void begin_step(const Circumstances& circumstances);
  [[nodiscard]] const Circumstances& circumstances() const { return circumstances_; }

  // Tensors come in execution order.
  const Judgement& judge(const Comparison& comparison, const Hints& hints);
  // Lets a tensor pass unjudged, and notes the error that it passes on.
  const Judgement& excuse(const TensorKey& key, double error);
  // Notes a tensor that cannot be compared, with the error that healthy ones reach in its dtype.
  void assume_healthy(const WholeTensor& tensor);

  [[nodiscard]] bool drifted() const { return drifted_; }
  // In this step or the one before, in the tensor's pass or an earlier one.
  [[nodiscard]] bool is_past_drift_limit(const WholeTensor& tensor) const;
  // The largest of each figure over the tensor's inputs; over all tensors, if some are unknown.
  [[nodiscard]] Judgement worst_input(const WholeTensor& tensor) const;

 private:
  double tolerance(const Comparison& comparison, const Judgement& inputs, const Hints& hints);
  double update_tolerance(const WholeTensor& tensor, double gradient_error);
  double updated_weight_tolerance(const Comparison& comparison, const Hints& hints);
  [[nodiscard]] double base_tolerance(const Comparison& comparison, const Judgement& inputs) const;
  [[nodiscard]] double factor_tolerance(const WholeTensor& tensor, const Judgement& inputs,
                                        const Hints& hints) const;
  [[nodiscard]] bool is_beyond_drift(const Comparison& comparison, const Judgement& inputs,
                                     const Hints& hints, const Judgement& result) const;
  void judge_unflipped(const Comparison& comparison, const Judgement& inputs, const Hints& hints,
                       Judgement& result) const;
  [[nodiscard]] bool has_heavy_tail(const WholeTensor& tensor) const;
  [[nodiscard]] double drift_of(const WholeTensor& tensor) const;  // D

  Circumstances circumstances_;
  std::map<TensorKey, Judgement> current_;
  std::map<TensorKey, Judgement> previous_;
  // The worst gradient error that has gone into each update's moments.
  std::map<TensorKey, double> moment_errors_;
  // Each weight of a as it was last seen, by site and name, and its error then.
  std::map<std::pair<std::string, std::string>, std::pair<Sketch, double>> weights_;
  Judgement worst_so_far_;
  bool weights_differ_ = false;  // after an update, which the next step is the first to use
  bool drifted_ = false;
  bool drifted_before_ = false;
  // The worst error of a healthy activation in the forward pass, and in either pass.
  std::array<double, 2> worst_errors_{};
  std::array<double, 2> previous_worst_errors_{};
};

}  // namespace rankscope::analysis
