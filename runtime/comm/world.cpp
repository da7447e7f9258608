#include "runtime/comm/world.h"

#include <fmt/format.h>
#include <mpi.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "formats/base/input_error.h"
#include "runtime/comm/transport.h"
#include "runtime/messages.h"

namespace rankscope::runtime {
namespace {

using namespace std::chrono_literals;

// Long enough for a blocked rank to notice a failure and close its trace.
constexpr auto time_to_settle = 3s;

// On an abort, mpirun drops whatever it has not yet read from the ranks' pipes.
void wait_until_errors_are_read() {
  struct stat status{};
  if (fstat(STDERR_FILENO, &status) != 0 || !S_ISFIFO(status.st_mode)) return;
  const auto deadline = std::chrono::steady_clock::now() + time_to_settle;
  for (int unread = 0; ioctl(STDERR_FILENO, FIONREAD, &unread) == 0 && unread > 0 &&
                       std::chrono::steady_clock::now() < deadline;) {
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace

// The ranks that have given up so far. Each sends its blame to all others, on a communicator that
// carries nothing else, so a notice gets through whatever collective is stuck.
class World::Notices {
 public:
  Notices() { MPI_Comm_dup(MPI_COMM_WORLD, &comm_); }
  Notices(const Notices&) = delete;
  Notices& operator=(const Notices&) = delete;
  ~Notices() { MPI_Comm_free(&comm_); }

  void announce(Blame blame, int rank, int size) {
    own_ = static_cast<int>(blame);
    for (int other = 0; other < size; ++other) {
      if (other == rank) continue;
      MPI_Request request = MPI_REQUEST_NULL;
      MPI_Isend(&own_, 1, MPI_INT, other, 0, comm_, &request);
      MPI_Request_free(&request);
    }
    add(own_, rank);
  }

  // Returns how many ranks have given up.
  int poll() {
    while (true) {
      int arrived = 0;
      MPI_Status status;
      MPI_Iprobe(MPI_ANY_SOURCE, 0, comm_, &arrived, &status);
      if (arrived == 0) return count_;
      int blame = 0;
      MPI_Recv(&blame, 1, MPI_INT, status.MPI_SOURCE, 0, comm_, MPI_STATUS_IGNORE);
      add(blame, status.MPI_SOURCE);
    }
  }

  [[nodiscard]] int reporting_rank() const { return best_.second; }

 private:
  void add(int blame, int rank) {
    if (count_++ == 0 || std::pair(blame, rank) < best_) best_ = {blame, rank};
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  int own_ = 0;
  int count_ = 0;
  std::pair<int, int> best_;
};

bool World::under_launcher() {
  // A batch script has SLURM_PROCID too, but only srun's tasks have a step.
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "SLURM_STEP_NUM_TASKS"}) {
    const char* value = std::getenv(name);
    if (value == nullptr) continue;
    if (!std::string_view(name).starts_with("SLURM") || std::string_view(value) != "1") return true;
  }
  return false;
}

World::World() {
  if (!under_launcher()) return;
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
  MPI_Comm_size(host, &ranks_on_this_host_);
  MPI_Comm_rank(host, &local_rank_);
  MPI_Comm_free(&host);
  notices_ = std::make_unique<Notices>();
}

World::~World() {
  if (!notices_) return;
  notices_.reset();
  MPI_Finalize();
}

std::optional<int> World::launched_size() const {
  if (!notices_) return std::nullopt;
  // Without PMIx, srun starts processes that each believe they are the only rank.
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  if (size_ == 1 && tasks != nullptr && std::string_view(tasks) != "1" &&
      std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) {
    throw InputError(fmt::format(
        "srun started {} tasks, but MPI sees only this one; use `srun --mpi=pmix`", tasks));
  }
  return size_;
}

std::string World::library_version() {
  std::string version(MPI_MAX_LIBRARY_VERSION_STRING, '\0');
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  // The rest names the machine that built the library.
  return version.substr(0, version.find_first_of(std::string_view(",\n\0", 3)));
}

std::string World::first_text(const std::string& own) const {
  if (size_ == 1) return own;
  int first = own.empty() ? size_ : rank_;
  MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (first == size_) return {};
  std::string text = own;
  int length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, first, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, first, MPI_COMM_WORLD);
  return text;
}

std::unique_ptr<Transport> World::connect(const Layout& layout) const {
  if (size_ == 1) return nullptr;
  return make_mpi_transport(layout, rank_, [this] { return notices_->poll() > 0; });
}

void World::fail(Blame blame, const std::string& message) const {
  if (size_ > 1) {
    notices_->announce(blame, rank_, size_);
    const auto deadline = std::chrono::steady_clock::now() + time_to_settle;
    while (notices_->poll() < size_ && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(2ms);
    }
    if (notices_->reporting_rank() != rank_) {
      // The reporting rank ends this process, unless it has died itself. Polling sends our notices
      // on.
      while (std::chrono::steady_clock::now() < deadline + 2 * time_to_settle) {
        notices_->poll();
        std::this_thread::sleep_for(10ms);
      }
    }
  }
  print_error(message);
  if (size_ > 1) {
    wait_until_errors_are_read();
    MPI_Abort(MPI_COMM_WORLD, exit_failed);
  }
  std::_Exit(exit_failed);
}

}  // namespace rankscope::runtime
