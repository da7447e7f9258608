#pragma once

#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// Joins what the comparison found with what run b shows by itself, and drops what both say.
std::vector<Clue> merge_clues(std::vector<Clue> differences, std::vector<Clue> own);

}  // namespace rankscope::analysis
