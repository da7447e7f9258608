// One whole step of two runs, in the terms in which the diff compares them.
#pragma once

#include "viewer/diff/align/alignment.h"
#include "viewer/diff/describe/settings.h"

namespace rankscope::inspect {

// The runs must outlive it.
struct BothSteps {
  BothSteps(const analysis::Run& run_a, const analysis::Run& run_b, int64_t step, int64_t shift)
      : settings(analysis::compare_settings(run_a, run_b)),
        recorded_a(run_a, step + shift),
        recorded_b(run_b, step),
        aligned(analysis::Aligner(settings.same_layout)
                    .align(recorded_a, recorded_b, run_a.is_whole() && run_b.is_whole())) {}

  analysis::SettingsComparison settings;
  analysis::StepView recorded_a;
  analysis::StepView recorded_b;
  analysis::Aligned aligned;
};

}  // namespace rankscope::inspect
