// Stands between mpirun and the terminal.
#pragma once

#include <string>
#include <vector>

namespace rankscope::runtime {

struct MpirunEnding {
  int status = 0;          // from waitpid
  int ended_by = 0;        // the signal on which the ranks were ended at once, or 0
  bool stalled = false;    // it outlived all ranks, and was killed
  bool explained = false;  // a rank's error has been shown
  std::string banner;      // what it wrote to standard error itself, which has not been shown
};

// Returns once no rank is left. The child calls `prepare` just before it becomes mpirun.
MpirunEnding supervise_mpirun(std::vector<std::string> command, void (*prepare)());

}  // namespace rankscope::runtime
