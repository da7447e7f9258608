// What changes from step to step: the learning rate and the loss scale.
#pragma once

#include <cstdint>

#include "runtime/options.h"

namespace rankscope::runtime {

// `steps` is the length of the run, where a decay ends unless the options say otherwise.
double learning_rate(const OptimizerOptions& options, int64_t step, int64_t steps);

// Halves on overflow, and doubles after a window of steps without one.
class LossScaler {
 public:
  // Only fp16 is scaled.
  LossScaler(const LossScaleOptions& options, kernels::DType dtype);

  [[nodiscard]] double scale() const { return scale_; }
  [[nodiscard]] int64_t good_steps() const { return good_steps_; }
  // A fixed scale stays as it is.
  void resume(double scale, int64_t good_steps);

  // Returns false if a lower scale is not to be had, so that the overflow is a failure.
  bool back_off();
  void count_good_step();

 private:
  LossScaleOptions options_;
  bool dynamic_;
  double scale_;
  int64_t good_steps_ = 0;
};

}  // namespace rankscope::runtime
