// A loaded step with everything that analyses derive from it.
#pragma once

#include "viewer/analysis/assembly.h"
#include "viewer/analysis/causality.h"

namespace rankscope::analysis {

struct StepView {
  StepView(const Run& source, int64_t number, const StepView* previous)
      : StepView(source, load_step(source, number), previous) {}
  StepView(const Run& source, Step loaded, const StepView* previous)
      : run(source),
        step(std::move(loaded)),
        assembly(step, previous != nullptr && previous->step.number + 1 == step.number
                           ? &previous->step
                           : nullptr),
        causality(step) {}
  // The members point into each other.
  StepView(const StepView&) = delete;
  StepView& operator=(const StepView&) = delete;
  ~StepView() = default;

  const Run& run;
  Step step;
  const Assembly assembly;
  const Causality causality;
};

// A finding with its logical time in the step. Of several errors, the earliest is the root cause.
struct Clue {
  Finding finding;
  uint64_t time = 0;
};

}  // namespace rankscope::analysis
