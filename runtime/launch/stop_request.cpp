
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

#include "runtime/launch/launcher.h"

namespace rankscope::runtime {
namespace {

std::atomic<bool> interrupted = false;

}  // namespace

void listen_for_stop_requests() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = true; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGUSR1, &action, nullptr);
  action.sa_flags |= static_cast<int>(SA_RESETHAND);
  sigaction(SIGINT, &action, nullptr);
  if (started_by_own_launcher()) prctl(PR_SET_PDEATHSIG, SIGKILL);
}

bool stop_requested() {
  int waiting = 0;
  return interrupted ||
         (started_by_own_launcher() && ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting > 0);
}

}  // namespace rankscope::runtime
