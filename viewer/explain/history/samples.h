// What a step shows of each of its samples.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

struct SampleValue {
  int64_t sample = 0;
  double value = 0;
  Ranks ranks;  // that hold it
  Event piece;  // one of theirs
};

double mean_of(std::span<const SampleValue> values);

// Its place among the samples of its piece, which is its row in that microbatch.
int64_t row_of(const SampleValue& value);

// The mean over each sample's counted tokens, highest first. Empty if the trace does not say.
std::vector<SampleValue> sample_losses(const StepView& view);

// For a loss of another kind: how large each sample's gradient is, in the first tensors of the
// backward pass, against the median sample's. Highest first.
std::vector<SampleValue> sample_gradients(const StepView& view);

// The root mean square of each sample's row projections, highest first.
std::vector<SampleValue> sample_sizes(const WholeTensor& tensor);

}  // namespace rankscope::analysis
