// The CUDA back end, for code that includes no CUDA header.
#pragma once

#include <memory>
#include <string>

#include "kernels/core/device.h"

namespace rankscope::kernels {

struct CudaOptions {
  int local_rank = 0;   // ranks take the host's devices in turn
  bool poison = false;  // as on the CPU
};

// Why no CUDA device can be used; empty if one can.
std::string cuda_unavailable();

// Throws KernelError.
std::unique_ptr<Device> make_cuda_device(const CudaOptions& options = {});

}  // namespace rankscope::kernels
