// Megatron's two grids of ranks, and the sizes that they must divide.
#pragma once

#include "viewer/check/job.h"

namespace rankscope::check {

struct Axis {
  std::string name;
  int64_t size = 1;
  int64_t stride = 1;

  [[nodiscard]] int64_t coordinate(int64_t rank) const { return rank / stride % size; }
  // Every group along this axis, by first rank.
  [[nodiscard]] std::vector<std::vector<int64_t>> groups(int64_t world) const;
};

struct Layout {
  int64_t world = 1;
  std::vector<Axis> axes;  // tp, cp, dp and pp; with experts, also etp, ep and edp
  int64_t virtual_stages = 1;
  std::optional<int64_t> microbatches;

  [[nodiscard]] int64_t size(std::string_view axis) const;
};

// Nothing unless the world size is known and fits the parallel sizes.
std::optional<Layout> check_layout(const PlannedJob& job, Findings& findings);

}  // namespace rankscope::check
