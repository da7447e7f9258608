// Finds live memory that keeps growing.
#pragma once

#include <optional>
#include <vector>

#include "viewer/profile/profile.h"

namespace rankscope::profile {

std::optional<analysis::Finding> find_growth(const std::vector<RankProfile>& ranks);

}  // namespace rankscope::profile
