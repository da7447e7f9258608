// The kernel launches of one step, set against their device's limits.
#pragma once

#include <string>
#include <vector>

#include "viewer/gui/data/tables/scan.h"

namespace rankscope::tables {

struct Limit {
  std::string name;  // "grid.y"
  int64_t value = 0;
  int64_t least = 0;
  int64_t most = 0;

  [[nodiscard]] bool broken() const { return value < least || value > most; }
  [[nodiscard]] double share() const {
    return static_cast<double>(value) / static_cast<double>(most);
  }
};

// Launches of one kernel at one site, with one geometry.
struct Launches {
  std::string kernel;
  std::string target;
  bool planned = false;
  std::vector<int64_t> grid;
  std::vector<int64_t> block;
  int64_t shared_bytes = 0;
  std::string error;
  std::vector<Limit> limits;  // empty unless the target is an NVIDIA GPU
  analysis::Ranks ranks;
  int64_t count = 0;
  Example first;

  // A broken limit, or else the one that is most used up; null if there are none.
  [[nodiscard]] const Limit* nearest_limit() const;
};

// Refused ones first, then in the order of the first rank that made them.
std::vector<Launches> launches_in(const Source& source, int64_t step);

}  // namespace rankscope::tables
