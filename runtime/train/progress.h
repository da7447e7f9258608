// What rank 0 tells the terminal and the metrics file.
#pragma once

#include <cstdint>
#include <fstream>
#include <string>

#include "runtime/train/plan.h"

namespace rankscope::runtime {

struct StepResult {
  int64_t step = 0;
  double loss = 0;
  double grad_norm = 0;
  double lr = 0;
  int64_t tokens = 0;  // counted in the loss, over the global batch
  double seconds = 0;
  double loss_scale = 1;
  bool skipped = false;
};

// Does nothing on the other ranks.
class Progress {
 public:
  // Opens the metrics file: a new one, or when resuming, the end of the old one. Throws InputError.
  explicit Progress(const Plan& plan);
  virtual ~Progress() = default;

  void begin() const;
  // Called between steps.
  virtual void step(const StepResult& result);
  void say(const std::string& line) const;

 private:
  const Plan& plan_;
  std::ofstream metrics_;
};

}  // namespace rankscope::runtime
