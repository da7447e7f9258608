#include "runtime/launch/launcher.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <system_error>
#include <vector>

#include "formats/input_error.h"
#include "runtime/launch/descriptor.h"
#include "runtime/launch/private_network.h"
#include "runtime/messages.h"

namespace rankscope::runtime {
namespace {

using Clock = std::chrono::steady_clock;

constexpr const char* launcher_variable = "RANKSCOPE_LAUNCHED";
constexpr std::array watched_signals = {SIGINT, SIGUSR1, SIGTERM, SIGCHLD};
constexpr int max_local_ranks = 1024;
constexpr size_t max_held_bytes = 16 << 10;
// mpirun takes about a second to end its ranks and remove their shared memory.
constexpr auto time_to_terminate = std::chrono::seconds(3);

// The relocatable archive brings its own Open MPI, which must be told where it now lies.
std::string find_mpirun() {
  const std::filesystem::path prefix =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() /
      "libexec/rankscope";
  if (!exists(prefix / "bin/mpirun")) return RANKSCOPE_MPIRUN;
  for (const char* name : {"OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"})
    setenv(name, prefix.c_str(), 1);
  setenv("OMPI_PRTERUN", (prefix / "bin/prterun").c_str(), 1);
  return prefix / "bin/mpirun";
}

std::vector<std::string> mpirun_command(int ranks, std::span<const std::string> arguments) {
  if (ranks > max_local_ranks) {
    throw InputError(fmt::format(
        "the layout has {} ranks, and at most {} are started on one host; use mpirun or srun",
        ranks, max_local_ranks));
  }
  const std::string mpirun = find_mpirun();
  if (access(mpirun.c_str(), X_OK) != 0) {
    throw InputError(fmt::format(
        "cannot start {} ranks: {} is missing; start them with your own Open MPI, as in "
        "`mpirun -n {} rankscope train ...`",
        ranks, mpirun, ranks));
  }
  std::vector<std::string> command = {mpirun,
                                      "-n",
                                      std::to_string(ranks),
                                      "--oversubscribe",
                                      "--bind-to",
                                      "none",
                                      "--host",
                                      fmt::format("localhost:{}", ranks)};
  if (geteuid() == 0) command.emplace_back("--allow-run-as-root");
  command.push_back(std::filesystem::read_symlink("/proc/self/exe"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

// Shared memory only. A setting that the user made stays.
void set_rank_environment() {
  setenv(launcher_variable, "1", 1);
  setenv("OMPI_MCA_pml", "ob1", 0);
  // Open MPI 4 calls the shared-memory transport `vader`, and 5 knows that name too.
  setenv("OMPI_MCA_btl", "self,vader", 0);
  setenv("OMPI_MCA_coll", "^ucc,hcoll,han", 0);
  setenv("OMPI_MCA_osc", "^ucx", 0);
  // Ranks usually outnumber cores, and one that spins keeps a core from the one it waits for.
  setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
  // Merely loaded, UCX spends half a second of each rank's time hooking mmap.
  setenv("UCX_MEM_EVENTS", "no", 0);
  // The recorder writes the backtrace of a crash, once.
  setenv("OMPI_MCA_opal_signal", "", 0);
  // The kernels call OpenBLAS from their own threads. Its threads would only spin at the start.
  setenv("OPENBLAS_NUM_THREADS", "1", 0);
  // Inside a Slurm allocation, mpirun would reach for the other nodes.
  unsetenv("SLURM_JOBID");
}

// A handler may run on any thread that a library started, so it only passes the signal on.
int signal_pipe = -1;

void forward_signal(int signal) {
  const int saved = errno;
  const auto byte = static_cast<char>(signal);
  [[maybe_unused]] const ssize_t written = write(signal_pipe, &byte, 1);
  errno = saved;
}

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "pipe");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

[[noreturn]] void become_mpirun(std::vector<std::string> command, pid_t launcher, int input,
                                int errors) {
  // In a session of its own, mpirun does not see the terminal's Ctrl-C, on which it kills at once.
  setsid();
  for (const int signal : watched_signals) std::signal(signal, SIG_DFL);
  enter_private_network();
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != launcher) std::_Exit(exit_failed);
  dup2(input, STDIN_FILENO);
  dup2(errors, STDERR_FILENO);
  set_rank_environment();

  std::vector<char*> pointers;
  pointers.reserve(command.size() + 1);
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  execv(pointers[0], pointers.data());
  print_error(fmt::format("cannot run {}: {}", command[0], std::strerror(errno)));
  std::_Exit(exit_bad_input);
}

// mpirun's standard error. Our own lines pass at once; its banners are held back, and shown only
// if nothing else explains a failure.
class ErrorFilter {
 public:
  // Returns false at the end of the stream.
  bool read_from(int descriptor) {
    std::array<char, 4096> buffer{};
    const ssize_t count = read(descriptor, buffer.data(), buffer.size());
    if (count <= 0) return false;
    partial_.append(buffer.data(), count);
    for (size_t end = 0; (end = partial_.find('\n')) != std::string::npos;) {
      take(std::string_view(partial_).substr(0, end + 1));
      partial_.erase(0, end + 1);
    }
    return true;
  }

  [[nodiscard]] bool explained() const { return explained_; }
  [[nodiscard]] std::string held() const { return held_ + partial_; }

 private:
  void take(std::string_view line) {
    const bool error = line.starts_with(error_prefix);
    if (!line.starts_with("rankscope")) {
      if (held_.size() < max_held_bytes) held_ += line;
    } else if (!error || !explained_) {
      std::fwrite(line.data(), 1, line.size(), stderr);
    }
    explained_ |= error;
  }

  std::string partial_;
  std::string held_;
  bool explained_ = false;
};

// "rank 5", if mpirun named the rank that died.
std::string dead_rank(const std::string& banner) {
  constexpr std::string_view marker = "process rank ";
  const size_t at = banner.find(marker);
  if (at == std::string::npos) return "a rank";
  const size_t start = at + marker.size();
  return "rank " + banner.substr(start, banner.find_first_not_of("0123456789", start) - start);
}

// Whether a process has children, and all of them have ended without being collected.
bool has_only_dead_children(pid_t parent) {
  bool any = false;
  std::error_code error;
  for (std::filesystem::directory_iterator thread(fmt::format("/proc/{}/task", parent), error), end;
       !error && thread != end; thread.increment(error)) {
    std::ifstream children(thread->path() / "children");
    for (pid_t child = 0; children >> child; any = true) {
      std::string status;
      std::getline(std::ifstream(fmt::format("/proc/{}/stat", child)), status);
      if (status.find(") Z ") == std::string::npos) return false;
    }
  }
  return any;
}

class Supervisor {
 public:
  explicit Supervisor(std::vector<std::string> command) {
    signal_pipe = signals_.writer.get();
    for (const int signal : watched_signals) std::signal(signal, forward_signal);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const pid_t launcher = getpid();
    std::fflush(nullptr);
    mpirun_ = fork();
    if (mpirun_ < 0) throw std::system_error(errno, std::generic_category(), "starting mpirun");
    if (mpirun_ == 0) {
      become_mpirun(std::move(command), launcher, input_.reader.get(), errors_.writer.get());
    }
    errors_.writer = {};
  }

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor() { signal_pipe = -1; }

  // Returns mpirun's wait status, once no rank is left.
  int wait() {
    int status = 0;
    while (waitpid(mpirun_, &status, WNOHANG) == 0) {
      std::array<pollfd, 2> watched = {
          {{signals_.reader.get(), POLLIN, 0}, {errors_.reader.get(), POLLIN, 0}}};
      poll(watched.data(), watched.size(), 200);
      if (watched[0].revents != 0) handle_signal();
      if (watched[1].revents != 0 && !filter_.read_from(errors_.reader.get())) errors_.reader = {};
      watch_for_stall();
      if (stalled_ || (kill_at_ && Clock::now() > *kill_at_)) kill(mpirun_, SIGKILL);
    }
    fcntl(errors_.reader.get(), F_SETFL, O_NONBLOCK);
    while (filter_.read_from(errors_.reader.get())) {
    }
    // Ranks die with mpirun, and become our children then.
    const auto deadline = Clock::now() + time_to_terminate;
    for (pid_t reaped = 0; reaped >= 0 && Clock::now() < deadline;) {
      reaped = waitpid(-1, nullptr, WNOHANG);
      if (reaped == 0) usleep(5000);
    }
    return status;
  }

  [[nodiscard]] const ErrorFilter& errors() const { return filter_; }
  // The signal on which the ranks were ended at once, or 0.
  [[nodiscard]] int ended_by() const { return ended_by_; }

  [[nodiscard]] bool stalled() const { return stalled_; }

 private:
  // mpirun can deadlock while it takes a failed job down, for instance if a rank could not start.
  void watch_for_stall() {
    if (Clock::now() < next_look_) return;
    next_look_ = Clock::now() + time_to_terminate;
    const bool abandoned = has_only_dead_children(mpirun_);
    stalled_ |= std::exchange(looked_abandoned_, abandoned) && abandoned;
  }

  void handle_signal() {
    unsigned char signal = 0;
    if (read(signals_.reader.get(), &signal, 1) != 1 || signal == SIGCHLD) return;
    if (signal == SIGUSR1 || (signal == SIGINT && !asked_to_stop_)) {
      // mpirun hands its input to rank 0, which looks at it after each step.
      asked_to_stop_ = write(input_.writer.get(), "\n", 1) == 1;
      std::fputs("rankscope: stopping after this step; Ctrl-C again stops at once\n", stderr);
    } else if (ended_by_ == 0) {
      ended_by_ = signal;
      kill(mpirun_, SIGTERM);
      kill_at_ = Clock::now() + time_to_terminate;
    }
  }

  Pipe signals_ = make_pipe();
  Pipe input_ = make_pipe();
  Pipe errors_ = make_pipe();
  ErrorFilter filter_;
  pid_t mpirun_ = -1;
  bool asked_to_stop_ = false;
  int ended_by_ = 0;
  std::optional<Clock::time_point> kill_at_;
  Clock::time_point next_look_;
  bool looked_abandoned_ = false;
  bool stalled_ = false;
};

}  // namespace

int launch_ranks(int ranks, std::span<const std::string> arguments, const std::string& trace) {
  Supervisor supervisor(mpirun_command(ranks, arguments));
  const int status = supervisor.wait();
  if (supervisor.ended_by() != 0) return 128 + supervisor.ended_by();

  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : exit_failed;
  if (code == 0 || code == exit_interrupted) return code;
  if (supervisor.errors().explained()) return code == exit_bad_input ? code : exit_failed;
  const std::string banner = supervisor.errors().held();
  if (supervisor.stalled()) {
    std::fputs(banner.c_str(), stderr);
    print_error("mpirun stopped responding after all ranks had ended");
  } else if (const int signal = code - 128; signal > 0 && signal < NSIG) {
    print_error(with_advice(
        fmt::format("{} died of signal {} ({})", dead_rank(banner), signal, strsignal(signal)),
        trace));
  } else {
    std::fputs(banner.c_str(), stderr);
    print_error(WIFEXITED(status) ? fmt::format("mpirun failed with exit code {}", code)
                                  : fmt::format("mpirun died of signal {}", WTERMSIG(status)));
  }
  return exit_failed;
}

bool started_by_own_launcher() { return std::getenv(launcher_variable) != nullptr; }

}  // namespace rankscope::runtime
