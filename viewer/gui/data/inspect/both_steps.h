// One whole step of two runs, in the terms in which the diff compares them.
#pragma once

#include "viewer/diff/align/alignment.h"
#include "viewer/diff/describe/settings.h"
#include "viewer/diff/measure/comparison.h"
#include "viewer/gui/data/inspect/slices.h"

namespace rankscope::inspect {

class BothSteps {
 public:
  // The runs must outlive this.
  BothSteps(const analysis::Run& a, const analysis::Run& b, int64_t step)
      : settings_(analysis::compare_settings(a, b)),
        a_(a, step),
        b_(b, step),
        aligned_(analysis::Aligner(settings_.same_layout).align(a_, b_)),
        pairing_{settings_.same_layout && aligned_.same_cut,
                 a.is_whole() && b.is_whole() && a_.step.finished() && b_.step.finished()} {}

  [[nodiscard]] const analysis::Assembly& a() const {
    return (aligned_.a ? *aligned_.a : a_).assembly;
  }
  [[nodiscard]] const analysis::Assembly& b() const {
    return (aligned_.b ? *aligned_.b : b_).assembly;
  }
  [[nodiscard]] const analysis::Pairing& pairing() const { return pairing_; }
  [[nodiscard]] bool has_same_sketches() const { return settings_.comparable; }

  // Pieces without a placement can be set against each other only in one layout.
  [[nodiscard]] bool can_compare(const analysis::WholeTensor& reference,
                                 const analysis::WholeTensor& tensor) const {
    return reference.is_local() == tensor.is_local() &&
           (!tensor.is_local() || pairing_.same_layout);
  }

 private:
  analysis::SettingsComparison settings_;
  analysis::StepView a_;
  analysis::StepView b_;
  analysis::Aligned aligned_;
  analysis::Pairing pairing_;
};

}  // namespace rankscope::inspect
