// Compares what ranks did, apart from the values: operations, launches, decisions and collectives.
#pragma once

#include <array>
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
  // The two actions that differ. Null for a rank that does nothing more.
  const Record* in_a = nullptr;
  const Record* in_b = nullptr;
};

ActionComparison compare_actions(const RankStep& a, const RankStep& b, const ActionRules& rules);

// Between two runs of one layout on the same data, with all ranks that differ in the same way.
std::optional<Clue> first_differing_action(const StepView& a, const StepView& b);

// A subject, and the back ends that a and b chose for it.
using ChangedChoice = std::array<std::string, 3>;

// Adds one finding for each subject whose choice differs between two runs of any layouts, unless it
// is `reported` already. A warning if both runs asked for the same, and otherwise a note.
void compare_decisions(const StepView& a, const StepView& b, std::set<ChangedChoice>& reported,
                       std::vector<Finding>& findings);

}  // namespace rankscope::analysis
