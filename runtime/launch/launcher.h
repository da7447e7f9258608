// Starts a job's ranks on this host, says how they ended, and passes on a request to stop.
#pragma once

#include <span>
#include <string>

namespace rankscope::runtime {

// Runs `ranks` copies of this program under mpirun, and returns the exit code. `trace` is the
// folder to point to if a rank dies.
int launch_ranks(int ranks, std::span<const std::string> arguments, const std::string& trace);

// Whether launch_ranks started this process.
bool started_by_own_launcher();

// ---- Ctrl-C, as a rank sees it ----

// From now on a first SIGINT asks to stop and a second one kills. SIGUSR1, which mpirun and srun
// pass on, asks to stop too. A rank of our own launcher also dies with its parent.
void listen_for_stop_requests();

// Whether this rank was asked to stop, by a signal or by the launcher.
bool stop_requested();

}  // namespace rankscope::runtime
