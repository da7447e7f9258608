// The checks that `explain` runs on each step. The table in examiner.cpp gives their priority.
#pragma once

#include <functional>
#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// Gets a run's steps in order, and may keep state between them. `repeats` says that the step has
// the pattern of the one before, which had no error and only finite tensors.
using Detector = std::function<std::vector<Clue>(const StepView& view, bool repeats)>;

// What the program or its device reported.
std::vector<Clue> find_failed_checks(const StepView& view);
std::vector<Clue> find_backend_problems(const StepView& view);
std::vector<Clue> find_illegal_launches(const StepView& view);
std::vector<Clue> find_failed_kernels(const StepView& view);

// Follows NaN and Inf back to the operation that made them from finite inputs.
Detector non_finite_detector();

// `cu_seqlens` is well formed, agrees with the unsplit batch's positions, and is passed on
// unchanged.
std::vector<Clue> find_bad_boundaries(const StepView& view);
// A loss mask holds only 0 and 1, and a token's loss is not negative.
std::vector<Clue> find_bad_masks(const StepView& view);
// Where labels are the next tokens within each shard, they must be so across shards too.
std::vector<Clue> find_broken_shard_edges(const StepView& view);
// Data-parallel ranks must not read the same samples.
Detector repeated_data_detector();

// Only the first mismatch: after it, every later call of the group is paired wrongly.
std::vector<Clue> find_collective_mismatches(const StepView& view);
// Its part that finds the rank out of step within one operation.
std::optional<Clue> find_changed_call_list(const StepView& view);
// An all-gather or all-to-all that every rank left out, so that an input lacks its output's tokens.
std::vector<Clue> find_missing_movement(const StepView& view);

// A reduction's result must be the sum of its inputs. Sketches are linear, so they show this.
Detector reduction_detector();
// A partial sum must be reduced before use.
std::vector<Clue> find_unreduced_sums(const StepView& view);
// The gradient norm must be that of all the gradients.
std::vector<Clue> find_wrong_gradient_norm(const StepView& view);

// Replicas, and recomputed activations, must agree in every bit. Only the first difference.
std::vector<Clue> find_replica_mismatches(const StepView& view);
std::vector<Clue> find_recomputation_mismatches(const StepView& view);

// The writer promised that the shard's copies are equal.
bool is_declared_replica(const Shard& shard);

// `shards` are those of the tensor whose copies differ.
Clue describe_replica_mismatch(const StepView& view, const WholeTensor& tensor,
                               const std::vector<const Shard*>& shards);

}  // namespace rankscope::analysis
