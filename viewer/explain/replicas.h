// Copies of a tensor that must agree in every bit.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// The writer promised that the shard's copies are equal.
bool is_declared_replica(const Shard& shard);

// `shards` are those of the tensor whose copies differ.
Clue describe_replica_mismatch(const StepView& view, const WholeTensor& tensor,
                               const std::vector<const Shard*>& shards);

}  // namespace rankscope::analysis
