// Draws results as one HTML file that needs no script and no network.
#pragma once

#include <string>
#include <vector>

#include "viewer/findings/report.h"
#include "viewer/profile/profile.h"

namespace rankscope::report {

struct MappedRank {
  int64_t rank = 0;
  std::string name;
  int64_t stage = 0;
  bool recorded = true;
};

// What a report is about.
struct Subject {
  std::string command;
  std::vector<MappedRank> ranks;  // of the run that the findings name; the second, if there are two
};

std::string to_html(const analysis::Report& report, const Subject& subject);
std::string to_html(const profile::Result& result, const Subject& subject);

}  // namespace rankscope::report
