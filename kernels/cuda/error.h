#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "kernels/core/error.h"

namespace rankscope::kernels::cuda {

inline void check(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return;
  throw KernelError(std::string(doing) + ": CUDA error: " + cudaGetErrorString(error));
}

}  // namespace rankscope::kernels::cuda
