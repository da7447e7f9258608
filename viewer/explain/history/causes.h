// Says why a spike began, from the step that first shows it and from what led up to that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "viewer/explain/history/routers.h"
#include "viewer/explain/history/samples.h"
#include "viewer/explain/history/sizes.h"
#include "viewer/explain/history/window.h"

namespace rankscope::analysis {

// A number of the optimizer's that rose at once.
struct Surge {
  int64_t step = 0;
  double from = 0;
  double to = 0;
  std::string site;
};

struct Onset {
  const StepView& view;
  const Sizes& sizes;
  const std::vector<SampleValue>& samples;  // their losses
  const Window& worst_samples;              // before this step
  const Window& losses;
  std::optional<Surge> rate;
  std::optional<Surge> update;
  std::optional<Collapse> collapse;
};

// A finding of the kind `spike`, whose message is only the cause.
Finding find_cause(const Onset& onset);

Finding describe_collapse(const Collapse& collapse);

}  // namespace rankscope::analysis
