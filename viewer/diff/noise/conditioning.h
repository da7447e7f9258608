// Estimates how much an operation can magnify the error of its inputs.
#pragma once

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// 1 for a well-conditioned operation, and unbounded where the true result cancels to nothing.
// `reference` holds `comparison.a`: a wrong value in the other run must not excuse itself.
double conditioning_of(const Comparison& comparison, const Assembly& reference);

// The largest magnitude on any rank.
double peak_of_all(const WholeTensor& tensor);

// The largest score that a router could make of its inputs, were they aligned.
double largest_possible_score(const WholeTensor& choices, const Assembly& assembly);

// The most terms that any rank summed into one of its elements; 0 if unknown.
uint64_t reduction_length_of(const WholeTensor& tensor);

}  // namespace rankscope::analysis
