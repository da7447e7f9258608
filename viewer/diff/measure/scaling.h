// Measures the factor that a run puts on a gradient between its last record of the backward pass
// and the optimizer. That needs no placement, since both records are of the same elements.
#pragma once

#include "viewer/model/updates.h"

namespace rankscope::analysis {

struct Scaling {
  double whole = 1;
  std::map<int64_t, double> by_rank;
};

// One process records no sum of a single term.
const WholeTensor* summed_gradient(const Update& update);

// Nothing if a record is missing, or holds only zeros or numbers that underflow.
std::optional<Scaling> scaling_of(const Update& update);

// Over all weights.
std::optional<double> median_scaling(const Assembly& assembly);

// Hooks see a reduced gradient when clip_grad_norm_ is called, and otherwise only as the optimizer
// gets it. Then it has the factor 1, and holds any clipping that was done by hand.
bool is_unscaled(double factor);

struct Ratio {
  double factor = 1;
  double rest = 0;  // the relative error that the factor leaves
};

// b / a, by their sketches. Nothing if one is null, unplaced or not finite.
std::optional<Ratio> ratio_of(const WholeTensor* a, const WholeTensor* b);

}  // namespace rankscope::analysis
