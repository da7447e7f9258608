// A run's metrics over its steps, with the spread between ranks.
#pragma once

#include <string>
#include <vector>

#include "viewer/gui/data/tables/scan.h"

namespace rankscope::tables {

// One entry for each step that has it. One rank's NaN or Inf takes over both extremes.
struct Metric {
  std::string name;
  std::vector<double> steps;
  std::vector<double> least;
  std::vector<double> most;
  std::vector<int64_t> rank_of_most;
};

// The loss, the gradient norm and memory first; the rest by name.
std::vector<Metric> metrics_of(const Source& source);

}  // namespace rankscope::tables
