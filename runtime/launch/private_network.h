#pragma once

namespace rankscope::runtime {

// Moves this process, which must have one thread, into a network that has only a loopback
// interface. mpirun listens on every interface whatever it is told, so this is what keeps a local
// job out of other hosts' reach. Does nothing where the system forbids it.
void enter_private_network();

}  // namespace rankscope::runtime
