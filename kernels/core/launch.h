#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::kernels {

// x, y, z. Signed and wide, so that an illegal request is kept as it was made.
using Dim3 = std::array<int64_t, 3>;

// What a launch is planned for, and its limits.
struct Target {
  std::string_view name;  // "cpu" or "sm_NN"; static storage
  int sm = 0;             // NN, or 0 for the CPU
  Dim3 max_grid{};
  Dim3 max_block{};
  int64_t max_block_threads = 0;
  int64_t max_shared_bytes = 0;  // of one block, with opt-in
};

// The CPU first, then the CUDA architectures.
const std::vector<Target>& known_targets();
const Target& cpu_target();
std::optional<Target> find_target(std::string_view name);

// On the CPU the grid counts the tasks given to the thread pool, a block is one thread, and the
// shared memory is a task's scratch space.
struct LaunchPlan {
  std::string_view kernel;  // static storage
  Dim3 grid{1, 1, 1};
  Dim3 block{1, 1, 1};
  int64_t shared_bytes = 0;  // dynamic
};

// Every limit that the plan breaks, such as "grid.y is 0, but must be at least 1", joined by "; ".
// Empty for a legal launch.
std::string launch_error(const LaunchPlan& plan, const Target& target);

// Sees each launch before it runs, on the calling thread. It may throw to prevent the launch.
// A kernel with no elements to write launches nothing.
class LaunchObserver {
 public:
  virtual ~LaunchObserver() = default;
  // `planned`: the plan is for another target than the device, and will not run.
  virtual void on_launch(const LaunchPlan& plan, const Target& target, bool planned) = 0;
};

}  // namespace rankscope::kernels
