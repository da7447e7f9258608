// Checks that the shards of a split sequence fit together.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// Where labels are the next tokens within each shard, they must be so across shards too.
std::vector<Clue> find_broken_seams(const StepView& view);

}  // namespace rankscope::analysis
