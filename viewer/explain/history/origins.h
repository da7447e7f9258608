// Finds where in the dataflow a change of size begins: a sudden one, or a long growth.
#pragma once

#include <cmath>
#include <optional>
#include <vector>

#include "viewer/explain/history/sizes.h"

namespace rankscope::analysis {

struct Jump {
  const Track* track = nullptr;
  double factor = 1;           // against its usual size
  std::vector<Event> pieces;   // those that jumped
  bool on_some_ranks = false;  // others hold a piece too, of the usual size
};

// The first tensor of a pass that left its usual size by more than its inputs did. The forward pass
// includes the data.
std::optional<Jump> find_jump(const Sizes& sizes, Phase pass);

struct Growth {
  const Track* track = nullptr;
  int64_t steps = 0;  // since it first stood out
  bool ends_in_softmax = false;

  [[nodiscard]] double factor() const {
    return std::exp(track->earlier(0) - track->earlier(steps + 1));
  }
};

// The first activation that has grown much, and faster than it did before.
std::optional<Growth> find_growth(const Sizes& sizes);

}  // namespace rankscope::analysis
