// Compares element by element, where both traces hold the values.
#pragma once

#include <optional>
#include <vector>

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

struct ElementDifference {
  int64_t row = 0;
  int64_t column = 0;
  double a = 0;
  double b = 0;
};

// The elements of a part that differ by more than `tolerance` times the reference's typical size,
// worst first. Nothing if some piece's values are not in the trace.
std::optional<std::vector<ElementDifference>> differing_elements(const Part& part,
                                                                 double tolerance);

}  // namespace rankscope::analysis
