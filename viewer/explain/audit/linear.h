// A whole tensor as the audit sees it: a point in the sketches' linear space, and a size.
#pragma once

#include <algorithm>

#include "viewer/model/assembly.h"
#include "viewer/model/sketch.h"

namespace rankscope::analysis {

inline bool is_measured(const WholeTensor* tensor) {
  return tensor != nullptr && !tensor->pending &&
         std::ranges::all_of(tensor->shards, [](const Shard& shard) {
           return count_non_finite(shard.first().tensor()) == 0;
         });
}

inline Sketch sketch_of(const WholeTensor& tensor) {
  Sketch sum;
  for (const Shard& shard : tensor.shards) sum.add(Sketch(shard.first().tensor(), false));
  return sum;
}

// Of the pieces, without regard to whether they are terms of a sum.
struct Totals {
  double count = 0;
  double non_zero = 0;
  double sum = 0;
  double squares = 0;
  uint64_t hash = 0;

  explicit Totals(const WholeTensor& tensor) {
    for (const Shard& shard : tensor.shards) {
      const trace::Fingerprint& print = shard.first().fingerprint();
      const double scale = scale_of(shard.first().tensor());
      count += static_cast<double>(print.count());
      non_zero += static_cast<double>(print.count() - print.zero_count());
      sum += print.sum() / scale;
      squares += print.sum_of_squares() / (scale * scale);
      hash += print.hash();
    }
  }
};

}  // namespace rankscope::analysis
