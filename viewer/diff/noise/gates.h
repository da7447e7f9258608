// Rounding opens and shuts some gates of a ReLU or a maximum, and each changes a whole element of
// the gradient.
#pragma once

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// By its operation's name, or by the zeros that it adds. `reference` holds `gradient`.
bool has_passed_gates(const WholeTensor& gradient, const Assembly& reference);

// The relative error that gates explain in such a gradient; 0 if the difference is spread over more
// elements than `input_error` can flip. Apart from those, `usual_error` is allowed. It needs a
// comparison with profiles.
double gate_allowance(const Comparison& comparison, double input_error, double usual_error);

}  // namespace rankscope::analysis
