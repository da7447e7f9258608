// Two runs' or two ranks' settings, launches and back ends, side by side.
#pragma once

#include <vector>

#include "viewer/gui/data/inspect/source.h"

namespace rankscope::inspect {

struct ContrastRow {
  std::string section;  // "configuration", "back end", "launch"
  std::string name;
  std::string a;  // empty if that side has none
  std::string b;
  // Such a difference changes the results, or is a fault.
  bool significant = false;
  // Where B did it first; no site for a setting.
  analysis::Place place;
  std::optional<int64_t> rank;
  uint64_t record = 0;

  [[nodiscard]] bool differs() const { return a != b; }
};

struct Contrast {
  std::vector<ContrastRow> rows;  // significant differences first
  std::string note;
};

// "32×4", without the dimensions of 1 at the end.
std::string extent_text(std::vector<int64_t> sizes);

// Launches and back ends are those of one step, gathered over the layers that run the same code.
Contrast contrast(const Pair& pair, int64_t step, const Effort& effort);

}  // namespace rankscope::inspect
