// The body of rankscope-train, and of rankscope-train-cuda, which links the GPU's libraries. They
// take so long to load that a run on the CPU must not pay for them.
#pragma once

#include "runtime/train/job.h"

namespace rankscope::runtime {

// Without a GPU back end, `--device cuda` starts the other program.
int run_program(int argc, char** argv, const GpuBackend* gpu);

}  // namespace rankscope::runtime
