#include <cstdlib>

#include "kernels/cuda/cuda.h"
#include "runtime/cuda/transports.h"
#include "runtime/program.h"

int main(int argc, char** argv) {
  using namespace rankscope;
  // Otherwise a first collective waits inside NCCL for its peers, where no time-out reaches.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  const runtime::GpuBackend gpu{
      kernels::cuda_unavailable,
      [](int local_rank, bool poison) { return kernels::make_cuda_device({local_rank, poison}); },
      runtime::connect_gpus};
  return runtime::run_program(argc, argv, &gpu);
}
