// Compares what two runs' headers say.
#pragma once

#include <optional>

#include "viewer/model/run.h"

namespace rankscope::analysis {

struct SettingsComparison {
  // Settings that decide the results. It is the root cause only if the results do differ.
  std::optional<Finding> config;
  // A note on library versions and environment.
  std::optional<Finding> versions;
  // The work is cut alike, so that pieces pair up rank by rank.
  bool same_layout = false;
  // Nothing at all differs and both programs promise to be deterministic, so every bit must agree.
  bool repeatable = false;
  // The sketches were made with the same keys.
  bool comparable = false;
};

SettingsComparison compare_settings(const Run& a, const Run& b);

}  // namespace rankscope::analysis
