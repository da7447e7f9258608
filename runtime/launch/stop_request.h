// Ctrl-C, as a rank sees it.
#pragma once

namespace rankscope::runtime {

// From now on a first SIGINT asks to stop and a second one kills. SIGUSR1, which mpirun and srun
// pass on, asks to stop too. A rank of our own launcher also dies with its parent.
void listen_for_stop_requests();

// Whether this rank was asked to stop, by a signal or by the launcher.
bool stop_requested();

}  // namespace rankscope::runtime
