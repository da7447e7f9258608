#include "recorder/launch/job.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "formats/base/input_error.h"

namespace rankscope::launch {
namespace {

// Returns the child, or -1 with errno set.
pid_t start(std::span<char*> command, const sigset_t& mask) {
  // The pipe closes on a successful exec, and carries errno otherwise.
  std::array<int, 2> report{};
  if (pipe2(report.data(), O_CLOEXEC) != 0) return -1;
  const pid_t child = fork();
  int error = errno;
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    execvp(command[0], command.data());
    error = errno;
    [[maybe_unused]] const ssize_t written = write(report[1], &error, sizeof error);
    std::_Exit(EXIT_FAILURE);
  }
  close(report[1]);
  const bool failed = child < 0 || read(report[0], &error, sizeof error) > 0;
  close(report[0]);
  errno = error;
  return failed ? -1 : child;
}

}  // namespace

int run_job(std::span<char*> command, const Environment& environment) {
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
  sigset_t watched;
  sigset_t before;
  sigemptyset(&watched);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2})
    sigaddset(&watched, signal);
  // If it were inherited as ignored, the child's status would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &watched, &before);

  const pid_t child = start(command, before);
  if (child < 0)
    throw InputError(fmt::format("cannot start {}: {}", command[0], std::strerror(errno)));
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&watched, &info);
    // A terminal sends its keys to the job too.
    const bool typed = info.si_code == SI_KERNEL && signal != SIGHUP;
    if (signal > 0 && signal != SIGCHLD && !typed) kill(child, signal);
  }
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace rankscope::launch
