// Compares what ranks did, apart from the values: operations, launches, decisions and collectives.
#pragma once

#include <optional>
#include <string_view>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

struct ActionRules {
  // Both ranks hold the same data, so sizes that follow from the data must agree too.
  bool same_data = false;
  // They are the same rank, so peers must agree too.
  bool same_rank = false;
  std::string_view name_a = "A";
  std::string_view name_b = "B";
};

struct ActionComparison {
  int64_t compared = 0;
  // The first action of `b` that differs, or its last if it stops short.
  Event at;
  std::optional<Finding> difference;
};

ActionComparison compare_actions(const RankStep& a, const RankStep& b, const ActionRules& rules);

// Choices of back end that differ between two runs of any layouts, one finding a subject. A warning
// if both runs asked for the same, and otherwise a note.
std::vector<Clue> compare_decisions(const StepView& a, const StepView& b);

// A quick test that `compare_actions` would find no difference under any rules.
bool act_alike(const RankStep& a, const RankStep& b);

}  // namespace rankscope::analysis
