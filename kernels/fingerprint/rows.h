// Fingerprints of some of a tensor's rows, so that threads can share one tensor.
#pragma once

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::kernels {

// As `fingerprint`, of the local rows in `rows`. Writes only their part of `row_projections`.
Fingerprint fingerprint_rows(const PlacedTensor& tensor, IndexRange rows,
                             std::span<float> row_projections);

// Adds the fingerprint of other rows of the same local tensor.
void add_rows(Fingerprint& total, const Fingerprint& part);

}  // namespace rankscope::kernels
