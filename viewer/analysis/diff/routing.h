// Tells a router's harmless flips, between experts whose scores tie within the noise, from bugs.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "viewer/analysis/diff/comparison.h"
#include "viewer/analysis/step_view.h"

namespace rankscope::analysis {

struct Flips {
  int64_t tokens = 0;
  int64_t flipped = 0;
  // Set if some token changed expert although its margin was far above the noise.
  std::optional<Clue> bug;
};

// Follows one step's flips through the layers.
class Routing {
 public:
  // `margins` compares the same site's `margin`, if both runs have it. Nothing if the choices
  // themselves are not in the traces.
  std::optional<Flips> examine(const StepView& view, const Comparison& choices,
                               const Comparison* margins);

  // The token has been through other experts in the two runs, so its values rightly differ.
  [[nodiscard]] bool is_set_aside(int64_t key) const;
  [[nodiscard]] bool any_flip() const { return !flipped_.empty(); }

 private:
  std::set<int64_t> flipped_;
};

}  // namespace rankscope::analysis
