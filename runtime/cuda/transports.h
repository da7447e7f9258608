// Transports whose transfers point into device memory. Like MPI's, they return when all is done.
#pragma once

#include <memory>
#include <vector>

#include "kernels/core/device.h"
#include "runtime/comm/transport.h"

namespace rankscope::runtime {

// NCCL if every rank has a GPU of its own; otherwise MPI, through host memory. Collective.
std::unique_ptr<Transport> connect_gpus(std::unique_ptr<Transport> mpi, const Layout& layout,
                                        int rank, kernels::Device& device);

std::unique_ptr<Transport> make_nccl_transport(std::unique_ptr<Transport> mpi, const Layout& layout,
                                               int rank, kernels::Device& device);

// Each member's bytes, a multiple of 4, in the group's order. For setting up.
std::vector<std::byte> gather_bytes(Transport& mpi, Group group, size_t members,
                                    std::span<const std::byte> own);

}  // namespace rankscope::runtime
