// Places what can still be placed of a job whose parallel code is hand-written and not described.
#pragma once

#include <set>
#include <string>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

// By site and name.
using Weights = std::set<std::pair<std::string, std::string>>;

// The unplaced weights of which every rank holds all. A name and a shape do not show that: layers
// and experts may be numbered within each rank. Either the ranks are known to be data parallel, or
// all such weights start out equal on all of them.
Weights find_whole_weights(const StepView& view, const Assembly& other, bool data_parallel);

// Makes replicas of these weights, their reduced gradients and moments. `with_terms`, the ranks'
// own gradients add up to the whole.
void place_weights(Step& step, const Weights& weights, bool with_terms);

void unplace_tokens(Step& step);

// If all ranks read the same batch, gives their copies of a sample one number. The writer had
// numbered them in turn.
bool merge_samples_of_ranks(Step& step, int64_t ranks);

// After that, a tensor as large as the reference's is a replica or a term of a sum, and a smaller
// one is some shard. Both steps must have the same keys.
void place_copies_and_terms(Step& step, const Step& reference);

}  // namespace rankscope::analysis
