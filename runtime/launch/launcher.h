// Starts a job's ranks on this host, and says how they ended.
#pragma once

#include <span>
#include <string>

namespace rankscope::runtime {

// Runs `ranks` copies of this program under mpirun, and returns the exit code. `trace` is the
// folder to point to if a rank dies.
int launch_ranks(int ranks, std::span<const std::string> arguments, const std::string& trace);

// Whether launch_ranks started this process.
bool started_by_own_launcher();

}  // namespace rankscope::runtime
