// Runs one step's microbatches in the 1F1B order. With one stage, that is gradient accumulation.
#pragma once

#include "runtime/inject/faults.h"
#include "runtime/model/stage.h"

namespace rankscope::runtime {

struct StepData {
  DataSources sources;
  int64_t seq_length = 0;
  int64_t step = 0;
  double token_weight = 0;  // in the step's loss
};

// Leaves the gradients in the parameters. On the last stage, returns each microbatch's share of the
// loss.
Values run_microbatches(Context& context, const Stage& stage, const StepData& data);

}  // namespace rankscope::runtime
