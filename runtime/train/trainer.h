#pragma once

#include <string>

#include "runtime/op/context.h"
#include "runtime/train/plan.h"
#include "runtime/train/progress.h"

namespace rankscope::runtime {

// How a run ended on all ranks together. What stops only some of them is an exception.
struct Ending {
  bool interrupted = false;
  std::string failure;  // empty if training went well
};

Ending train(Context& context, Plan& plan, Progress& progress);

}  // namespace rankscope::runtime
