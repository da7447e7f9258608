// Says why a spike began, from the step that first shows it and from what led up to that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "viewer/explain/history/course.h"
#include "viewer/explain/history/origins.h"
#include "viewer/explain/history/routers.h"
#include "viewer/explain/history/samples.h"
#include "viewer/explain/history/window.h"

namespace rankscope::analysis {

// After a rate far above any before, whatever goes wrong within these steps is its doing.
inline constexpr int64_t steps_to_do_harm = 16;

// A number of the optimizer's that rose at once.
struct Surge {
  int64_t step = 0;
  double from = 0;
  double to = 0;
  std::string site;
  bool is_record = false;  // far above all before, as a restart of a schedule is not
};

struct Onset {
  const StepView& view;
  const std::optional<Jump>& forward;
  const std::optional<Jump>& backward;
  const std::vector<SampleValue>& samples;  // their losses
  const Window& worst_samples;              // before this step
  const Window& mean_samples;
  std::optional<Surge> rate;
  std::optional<Surge> ramp;  // a steady rise of the rate to its highest, which ends in that step
  std::optional<Surge> update;
};

struct Cause {
  Finding finding;  // of the kind `spike`, with only the cause in its message
  // Nothing that came before could explain it: a setting, the data, or one rank's own numbers.
  bool is_original = false;
  // Not even something that had been building up.
  bool is_certain = false;
};

Cause find_cause(const Onset& onset);

// What builds up over many steps, and is placed in the first of them.
Finding describe_collapse(const Collapse& collapse);
Finding describe_growth(const Growth& growth, int64_t step);

// `drift` is what was building up as it began, or null.
Finding describe_relapse(const Relapse& relapse, bool maximises, const Finding* drift);
// The loss is higher from this step on, and nothing else has changed.
Finding describe_shift(int64_t step, const std::string& symptom);

}  // namespace rankscope::analysis
