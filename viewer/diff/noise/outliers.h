// Finds a few wrong tokens among so many that the tensor as a whole stays within its tolerance.
#pragma once

#include <algorithm>
#include <optional>

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// Healthy errors grow gradually, from layer to layer and from step to step, whereas a bug sets in
// at once. So an error is suspicious if it is above `least` and `rise` times what came `before`.
inline bool is_sudden(double error, double least, double before, double rise = 10) {
  return error > std::max(least, rise * before);
}

// With fewer columns, a token's one projection says too little about it.
inline constexpr uint64_t fewest_token_columns = 16;

// The error beyond which a token is an outlier in its tensor. `errors` are the tensor's
// `token_errors`, and not empty.
double outlier_threshold(const Comparison& comparison, const std::map<int64_t, double>& errors);

struct OutlierToken {
  int64_t key = 0;
  double error = 0;
  double earlier_error = 0;
};

// The tensor's worst token, if it is an outlier and sudden. `worst_so_far` is the largest error of
// a token in the step's earlier tensors, and is updated.
std::optional<OutlierToken> find_outlier_token(const Comparison& comparison, double& worst_so_far);

}  // namespace rankscope::analysis
