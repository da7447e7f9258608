// Which back ends a run chose, and why not the others.
#pragma once

#include <string>
#include <vector>

#include "viewer/gui/data/tables/scan.h"

namespace rankscope::tables {

struct Candidate {
  std::string name;
  std::vector<std::string> refusals;
};

// Decisions at one family of sites in which the same candidates were refused.
struct Decisions {
  std::string subject;
  std::string sites;  // `layers.*.attn.core`
  std::string requested;
  std::string chosen;
  bool fell_back = false;
  analysis::Ranks ranks;
  int64_t count = 0;
  Example first;
  // These three are the example's.
  std::vector<Candidate> candidates;
  analysis::Evidence facts;
  analysis::Evidence libraries;
};

// Those that chose nothing first, then the fallbacks.
std::vector<Decisions> decisions_in(const Source& source);

}  // namespace rankscope::tables
