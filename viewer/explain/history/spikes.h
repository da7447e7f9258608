// Compares each step with the run's own past: finds spikes, and whether the run got over them.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "viewer/explain/audit/progress.h"
#include "viewer/explain/history/causes.h"
#include "viewer/explain/history/course.h"
#include "viewer/explain/history/drifts.h"
#include "viewer/model/updates.h"

namespace rankscope::analysis {

class Spikes {
 public:
  // `is_new` says that the assembly is another than in the last call.
  void add_step(const StepView& view, bool is_new, std::span<const Update> updates,
                const std::optional<Movement>& movement);
  // `overflowed` says that the run went on to a NaN or Inf, and so did not recover.
  [[nodiscard]] std::vector<Finding> conclude(bool overflowed) const;

 private:
  struct Vitals {
    std::optional<double> loss;
    std::vector<SampleValue> samples;
    std::optional<double> gradient_norm;
    std::optional<Jump> forward;
    std::optional<Jump> backward;
  };
  // From a spike's first step until the loss is back.
  struct Episode {
    Cause cause;
    std::string symptom;
    int64_t first = 0;
    int64_t last = 0;
    Window before;   // the losses
    double bar = 0;  // a loss up to this is back to normal
    int64_t steps = 0;
    double peak = 0;
    double severity = 0;        // the largest excess of a symptom, in widths of its usual band
    std::deque<double> latest;  // losses
    int64_t last_high = -1;
    bool is_of_drift = false;  // which goes on, and says more later

    [[nodiscard]] bool is_back() const;
  };

  void follow_rate(const StepView& view, std::span<const Update> updates);
  void follow_movement(const Movement& movement);
  // In words, which are empty if only an activation shows it.
  [[nodiscard]] std::optional<std::string> symptom_of(const Vitals& now) const;
  [[nodiscard]] bool follows_record_rate() const;
  // The window follows a loss that rises step by step, as it does after a jump of the rate.
  [[nodiscard]] const Window& usual_losses() const;
  [[nodiscard]] double excess_of(double loss, const Window& usual) const;
  void remember(const Vitals& now);
  void begin_episode(const Onset& onset, std::string symptom);
  void follow_drift();
  void open_episode(Cause cause, std::string symptom, const Window& before);
  [[nodiscard]] bool is_only_shifted(const Vitals& now) const;
  void follow_episode(const Vitals& now);
  void end_episode();
  [[nodiscard]] std::optional<bool> has_recovered(const Episode& last, bool overflowed) const;
  void add_relapse(const Relapse& relapse, std::vector<Finding>& findings) const;
  [[nodiscard]] Finding cause_of(const Episode& episode) const;
  [[nodiscard]] Finding describe(const Episode& episode, std::optional<bool> recovered) const;

  Sizes sizes_;
  Drifts drifts_;
  Course course_;
  Window losses_;
  std::deque<std::pair<int64_t, double>> calm_losses_;  // by step, as far back as a drift reaches
  int64_t last_episode_ = -1;                           // its last step
  Window worst_samples_;
  Window mean_samples_;
  Window gradient_norms_;
  Window movements_;
  std::deque<double> rates_;
  std::optional<Surge> rate_surge_;
  std::optional<Surge> ramp_;
  Window losses_before_surge_;
  double highest_rate_ = 0;
  std::optional<Surge> update_surge_;
  double first_loss_ = 0;
  double largest_loss_ = 0;  // in magnitude
  bool is_signed_ = false;   // as a policy's loss is, which need not fall
  double highest_usual_norm_ = 0;
  int64_t step_ = 0;
  std::optional<Episode> episode_;
  std::vector<Episode> recovered_;
  int64_t further_spikes_ = 0;
  std::optional<Finding> shift_;
  bool maximises_ = false;
};

}  // namespace rankscope::analysis
