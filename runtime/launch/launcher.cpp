#include "runtime/launch/launcher.h"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <vector>

#include "formats/base/input_error.h"
#include "runtime/launch/supervisor.h"
#include "runtime/messages.h"

namespace rankscope::runtime {
namespace {

constexpr const char* launcher_variable = "RANKSCOPE_LAUNCHED";
constexpr int max_local_ranks = 1024;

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

// "rank 5", if mpirun named the rank that died.
std::string dead_rank(const std::string& banner) {
  constexpr std::string_view marker = "process rank ";
  const size_t at = banner.find(marker);
  if (at == std::string::npos) return "a rank";
  const size_t start = at + marker.size();
  return "rank " + banner.substr(start, banner.find_first_not_of("0123456789", start) - start);
}

}  // namespace

int launch_ranks(int ranks, std::span<const std::string> arguments, const std::string& trace) {
  const auto [status, ended_by, stalled, explained, banner] =
      supervise_mpirun(mpirun_command(ranks, arguments), set_rank_environment);
  if (ended_by != 0) return 128 + ended_by;

  const int code = WIFEXITED(status) ? WEXITSTATUS(status) : exit_failed;
  if (code == 0 || code == exit_interrupted) return code;
  if (explained) return code == exit_bad_input ? code : exit_failed;
  if (stalled) {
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
