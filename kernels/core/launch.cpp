#include "kernels/core/launch.h"

#include <fmt/format.h>

#include <limits>

namespace rankscope::kernels {
namespace {

Target cuda_target(std::string_view name, int sm, int64_t shared_kib) {
  return {.name = name,
          .sm = sm,
          .max_grid = {std::numeric_limits<int32_t>::max(), 65535, 65535},
          .max_block = {1024, 1024, 64},
          .max_block_threads = 1024,
          .max_shared_bytes = shared_kib * 1024};
}

}  // namespace

const std::vector<Target>& known_targets() {
  constexpr int64_t unlimited = std::numeric_limits<int64_t>::max();
  static const std::vector<Target> targets = {
      {.name = "cpu",
       .max_grid = {unlimited, 1, 1},
       .max_block = {1, 1, 1},
       .max_block_threads = 1,
       .max_shared_bytes = unlimited},
      cuda_target("sm_70", 70, 96),
      cuda_target("sm_75", 75, 64),
      cuda_target("sm_80", 80, 163),
      cuda_target("sm_86", 86, 99),
      cuda_target("sm_87", 87, 163),
      cuda_target("sm_89", 89, 99),
      cuda_target("sm_90", 90, 227),
      cuda_target("sm_100", 100, 227),
      cuda_target("sm_120", 120, 99),
  };
  return targets;
}

const Target& cpu_target() { return known_targets().front(); }

std::optional<Target> find_target(std::string_view name) {
  for (const Target& target : known_targets()) {
    if (target.name == name) return target;
  }
  return std::nullopt;
}

std::string launch_error(const LaunchPlan& plan, const Target& target) {
  std::string error;
  const auto check = [&](std::string_view what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return true;
    if (!error.empty()) error += "; ";
    error += value < least
                 ? fmt::format("{} is {}, but must be at least {}", what, value, least)
                 : fmt::format("{} is {}, but {} allows {}", what, value, target.name, most);
    return false;
  };
  constexpr std::array grid_names{"grid.x", "grid.y", "grid.z"};
  constexpr std::array block_names{"block.x", "block.y", "block.z"};
  for (size_t i = 0; i < 3; ++i) check(grid_names[i], plan.grid[i], 1, target.max_grid[i]);
  bool block_fits = true;
  for (size_t i = 0; i < 3; ++i) {
    if (!check(block_names[i], plan.block[i], 1, target.max_block[i])) block_fits = false;
  }
  if (block_fits) {
    check("the number of threads in a block", plan.block[0] * plan.block[1] * plan.block[2], 1,
          target.max_block_threads);
  }
  check("shared memory in bytes", plan.shared_bytes, 0, target.max_shared_bytes);
  return error;
}

}  // namespace rankscope::kernels
