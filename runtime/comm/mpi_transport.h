#pragma once

#include <functional>
#include <memory>

#include "runtime/comm/transport.h"

namespace rankscope::runtime {

// Collective over all ranks. `peer_has_failed` is polled while a transfer waits.
std::unique_ptr<Transport> make_mpi_transport(const Layout& layout, int rank,
                                              std::function<bool()> peer_has_failed);

}  // namespace rankscope::runtime
