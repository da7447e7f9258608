// Where each rank goes on the rank map.
#pragma once

#include <string>
#include <vector>

#include "viewer/gui/data/session.h"

namespace rankscope::gui {

struct RankCell {
  int64_t rank = 0;
  int column = 0;
  int row = 0;
};

// The ranks that share all coordinates but the two innermost.
struct RankBlock {
  std::string name;  // "dp 1, pp 0"
  int columns = 0;
  int rows = 0;
  std::vector<RankCell> cells;
};

struct RankLayout {
  std::string across;  // a dimension's name, or empty
  std::string down;
  std::vector<RankBlock> blocks;
  size_t period = 1;  // this many blocks in a row differ in one coordinate only
};

// EP refolds the ranks of the other dimensions, so it gives a second arrangement, `by_experts`.
// Ranks whose coordinates are unknown come last, in a block of their own.
RankLayout lay_out_ranks(const OpenRun& run, bool by_experts);

}  // namespace rankscope::gui
