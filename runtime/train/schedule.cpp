#include "runtime/train/schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace rankscope::runtime {

double learning_rate(const OptimizerOptions& options, int64_t step, int64_t steps) {
  const auto warmup = static_cast<double>(options.warmup_steps);
  if (step < options.warmup_steps) return options.lr * static_cast<double>(step + 1) / warmup;
  if (options.decay_style == "constant") return options.lr;
  const int64_t end = options.decay_steps.value_or(steps);
  if (step >= end) return options.min_lr;
  const double progress =
      (static_cast<double>(step) - warmup) / (static_cast<double>(end) - warmup);
  const double remaining = options.decay_style == "linear"
                               ? 1 - progress
                               : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return options.min_lr + remaining * (options.lr - options.min_lr);
}

LossScaler::LossScaler(const LossScaleOptions& options, kernels::DType dtype)
    : options_(options),
      dynamic_(dtype == kernels::DType::f16 && !options.fixed),
      scale_(dtype == kernels::DType::f16 ? options.fixed.value_or(options.initial) : 1) {}

void LossScaler::resume(double scale, int64_t good_steps) {
  if (!dynamic_) return;
  scale_ = scale;
  good_steps_ = good_steps;
}

bool LossScaler::back_off() {
  if (!dynamic_ || scale_ <= options_.minimum) return false;
  scale_ = std::max(scale_ / 2, options_.minimum);
  good_steps_ = 0;
  return true;
}

void LossScaler::count_good_step() {
  if (!dynamic_ || ++good_steps_ < options_.window) return;
  good_steps_ = 0;
  if (2 * scale_ <= std::numeric_limits<float>::max()) scale_ *= 2;
}

}  // namespace rankscope::runtime
