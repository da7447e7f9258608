// How far two runs, or two ranks, are apart in each tensor of a step, and in which tokens.
#pragma once

#include <vector>

#include "viewer/gui/data/inspect/grid.h"
#include "viewer/gui/data/inspect/source.h"

namespace rankscope::inspect {

struct TensorError {
  TensorName tensor;
  double error = 0;  // relative L2
  // What rounding explains. Unset where the diff did not judge the tensor.
  std::optional<double> allowed;
  bool non_finite = false;      // on one side only
  std::optional<int64_t> rank;  // of B, where the difference is largest

  bool is_weight = false;

  [[nodiscard]] bool exceeds() const { return non_finite || (allowed && !(error <= *allowed)); }
};

// Tensors along one axis and tokens along the other, each cell an error in units of the tensor's
// typical size.
struct TokenMap {
  std::shared_ptr<const Grid> grid;  // null if no tensor has tokens
  std::vector<size_t> tensors;       // for each row, its index among the errors
};

struct StepErrors {
  int64_t step = 0;
  std::vector<TensorError> tensors;  // by phase, then in the order of the dataflow
  std::string note;                  // what is left out, and why
  bool whole = true;                 // otherwise the step was too large, and there are no maps
  TokenMap every_tensor;             // by bands of tokens, where there are no row projections
  TokenMap projected;                // those that have them
};

// `report` is the pair's own, whose verdicts on its last step are reused.
StepErrors compare_step(const Pair& pair, const analysis::Report& report, int64_t step,
                        const Effort& effort);

}  // namespace rankscope::inspect
