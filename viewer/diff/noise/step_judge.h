// Judges one step's tensors: gathers the hints for `Judge`, excuses what a router's flips or a loss
// scaler explain, and keeps the first difference that is suspicious but proves no bug.
#pragma once

#include "viewer/diff/measure/step_pair.h"
#include "viewer/diff/noise/judge.h"
#include "viewer/diff/noise/outliers.h"
#include "viewer/diff/noise/overrides.h"

namespace rankscope::analysis {

struct Suspicion {
  enum Cause { beyond_drift, beyond_flips, expert_gradients, outlier_token };
  Cause cause = beyond_drift;
  Place place;
  double error = 0;
  double baseline = 0;  // the inputs' error, or that of the worst earlier token
  int64_t token = 0;
};

// Nothing says how far healthy runs drift over deleted steps, so the step after them proves no bug.
// It passes only if the runs are within this distance, and no failed tensor's error is sudden:
// drift reaches a tensor through its inputs.
inline constexpr double tolerance_after_gap = 0.01;
inline bool is_sudden_after_gap(double error, double input_error) {
  return is_sudden(error, 1e-4, input_error, 32);
}

// Tensors come in execution order.
class StepJudge {
 public:
  StepJudge(const StepPair& pair, const Overrides& overrides, Judge& judge);

  // Whether a loss scaler throws it away. The finite parts of such gradients need not agree.
  bool discard_if_overflowed(const WholeTensor& tensor);
  // Sets `misrouting` for a router's choices that noise does not explain.
  const Judgement& judge(const Comparison& comparison, std::optional<Misrouting>& misrouting);

  // Both only while no tensor has failed: for each that passed, and at the end of the step.
  void screen(const Comparison& comparison, const Judgement& judgement);
  void screen_excused_gradients();

  [[nodiscard]] const std::optional<Suspicion>& suspicion() const { return suspicion_; }
  [[nodiscard]] int64_t flipped_tokens() const { return flipped_tokens_; }
  // A loss scaler left out the update, in either run.
  [[nodiscard]] bool skipped() const { return skipped_; }

 private:
  struct ExcusedGradients {
    double squared_error = 0;
    double squared_norm = 0;
    double input_error = 0;
  };

  const Judgement* judge_choices(const Comparison& comparison,
                                 std::optional<Misrouting>& misrouting);
  bool excuse_if_flipped(const Comparison& gradient);
  void suspect(Suspicion suspicion) {
    if (!suspicion_) suspicion_ = std::move(suspicion);
  }

  const StepPair& pair_;
  const Overrides& overrides_;
  Judge& judge_;
  bool skipped_;
  Routing routing_{!pair_.hooked};
  // What flips add to the error, by the router's site and recompute pass.
  std::map<std::pair<std::string, uint32_t>, double> flip_errors_;
  std::map<std::string, ExcusedGradients> excused_;  // by site
  std::set<TensorKey> overflowed_;
  double worst_token_error_ = 0;
  int64_t flipped_tokens_ = 0;
  std::optional<Suspicion> suspicion_;
};

}  // namespace rankscope::analysis
