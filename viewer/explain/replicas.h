// Tensors that must agree in every bit within one run: replicas, and recomputed activations.
#pragma once

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// The writer promised that the shard's copies are equal.
bool is_declared_replica(const Shard& shard);

// `shards` are those of the tensor whose copies differ.
Clue describe_replica_mismatch(const StepView& view, const WholeTensor& tensor,
                               const std::vector<const Shard*>& shards);

// Only where a difference begins, not what follows from it.
std::vector<Clue> find_replica_mismatches(const StepView& view);
std::vector<Clue> find_recomputation_mismatches(const StepView& view);

}  // namespace rankscope::analysis
