// One rank's life: agree on the input, train, and end in step with the others.
#pragma once

#include <span>
#include <string>

#include "kernels/core/device.h"
#include "runtime/comm/world.h"

namespace rankscope::runtime {

// What a program that links CUDA adds to the runtime.
struct GpuBackend {
  std::string (*unavailable)();
  std::unique_ptr<kernels::Device> (*make_device)(int local_rank, bool poison);
  std::unique_ptr<Transport> (*connect)(std::unique_ptr<Transport> mpi, const Layout& layout,
                                        int rank, kernels::Device& device);
};

// Throws InputError, which says why no GPU can be used.
void require_gpu(const GpuBackend* gpu);

// Returns the exit code, unless a failure ends the whole job first.
int run_rank(const World& world, std::span<const std::string> arguments, const GpuBackend* gpu);

}  // namespace rankscope::runtime
