// What this folder's files derive from a tensor's fingerprints.
#pragma once

#include "viewer/gui/data/inspect/slices.h"
#include "viewer/gui/data/inspect/tensor.h"

namespace rankscope::inspect {

Statistics statistics_of(const analysis::Event& piece);
Statistics statistics_of(const analysis::WholeTensor& tensor, std::optional<int64_t> rank);

// Ascending; empty without tokens.
std::vector<int64_t> samples_of(const analysis::WholeTensor& tensor);

// NaN if the piece holds one, and otherwise an infinity.
double non_finite_of(const trace::Tensor& piece);

bool has_projections(const analysis::WholeTensor& tensor);

// Of the whole, or of the query's piece if the tensor has no placement. `exact` takes the row
// projections, and otherwise the bands.
Profile row_profile(const analysis::WholeTensor& tensor, const Query& query, bool exact);
Profile column_profile(const analysis::WholeTensor& tensor, const Query& query);

// Keeps the shards of which both ranks hold a replica, and of each the copy of `rank`.
analysis::WholeTensor shared_replicas(const analysis::WholeTensor& tensor, int64_t rank,
                                      int64_t other);

}  // namespace rankscope::inspect
