// The processes of one job: how they connect, agree before training, and end together when one
// fails.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "runtime/comm/transport.h"
#include "runtime/parallel/layout.h"

namespace rankscope::runtime {

// Why a rank gave up. The job prints the reason that comes first in this list.
enum class Blame : uint8_t { own_failure, waited, peer_failed };

class World {
 public:
  // Whether mpirun or srun started this process.
  static bool under_launcher();

  // Joins the launcher's ranks. Without a launcher the world is this process, and MPI is not used.
  World();
  // Waits for all ranks.
  ~World();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int ranks_on_this_host() const { return ranks_on_this_host_; }
  [[nodiscard]] int local_rank() const { return local_rank_; }
  // Absent without a launcher.
  [[nodiscard]] std::optional<int> launched_size() const;
  [[nodiscard]] static std::string library_version();

  // The next two are collective and have no time-out: they are for setting up.

  // The text of the lowest rank whose text is not empty.
  [[nodiscard]] std::string first_text(const std::string& own) const;
  // The transport must not outlive the world.
  [[nodiscard]] std::unique_ptr<Transport> connect(const Layout& layout) const;

  // Tells the other ranks, and gives them a moment to record what they were doing. Then one rank of
  // all that failed prints its message, and the job ends with exit code 1.
  [[noreturn]] void fail(Blame blame, const std::string& message) const;

 private:
  class Notices;
  std::unique_ptr<Notices> notices_;
  int rank_ = 0;
  int size_ = 1;
  int ranks_on_this_host_ = 1;
  int local_rank_ = 0;
};

}  // namespace rankscope::runtime
