// A profile as tables, each row with what a click on it selects.
#pragma once

#include <vector>

#include "viewer/gui/data/session.h"
#include "viewer/gui/data/table.h"
#include "viewer/profile/profile.h"

namespace rankscope::gui {

struct ProfileTable {
  const char* name = "";
  Table table;
  std::vector<Selection> targets;  // one for each row, or none; without a step
};

// Those that have rows. `run` is an index into the result's runs.
std::vector<ProfileTable> profile_tables(const profile::Result& result, size_t run);

// About how much memory profiling takes, which holds a whole step at a time.
double bytes_to_profile(const OpenRun& run);

inline constexpr const char* experts_table = "Experts";

}  // namespace rankscope::gui
