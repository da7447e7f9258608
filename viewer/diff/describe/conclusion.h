// Turns what the comparison of two runs found into a verdict, a summary and ordered findings.
#pragma once

#include "viewer/diff/describe/advice.h"
#include "viewer/diff/describe/resumption.h"
#include "viewer/diff/describe/settings.h"
#include "viewer/model/scope.h"
#include "viewer/model/step.h"

namespace rankscope::analysis {

struct Uncompared {
  struct Tensors {
    int64_t count = 0;
    std::vector<std::string> names;  // of the first, each once
    void add(const Place& place);
  };
  // One run has them and the other does not, or not all of their pieces.
  Tensors absent;
  // Both runs have them, but without a placement that relates their pieces.
  Tensors unplaced;
  // In every step those are a minority of the activations, and weights' gradients were compared.
  bool unplaced_are_covered = true;
  bool evaluation = false;  // whose tensors have no placement
};

struct DiffOutcome {
  SettingsComparison settings;
  std::optional<Resumption> resumption;
  Scope scope_in_a;
  Report report;  // with B's findings and both runs' series
  Agreement agreement;
  std::vector<Finding> reference_errors;
  // The first difference that is suspicious, but proves no bug.
  std::optional<Finding> warning;
  std::vector<int64_t> suspicious_steps;
  // Why later steps were not compared, although no error was found.
  std::optional<Finding> early_end;
  // What the detectors of `explain` could not judge, in A and in B.
  std::pair<std::vector<Finding>, std::vector<Finding>> unexamined;
  std::vector<Finding> alignment_notes;
  std::vector<std::string> unused_tolerances;
  Uncompared uncompared;
  // Those that would hide a large error, the first of them, and the noise that is to blame.
  std::vector<int64_t> blunt_steps;
  StepAgreement first_blunt;
  Noise first_blunt_noise;
  Noise noise;
  int64_t flipped_tokens = 0;
  bool diverged = false;   // B differs from a reference that did not fail
  bool projected = false;  // as `Aligner::projected` says

  [[nodiscard]] int64_t shift() const { return resumption ? resumption->shift() : 0; }
  [[nodiscard]] bool failed() const {
    return has_error(report.findings) || !reference_errors.empty();
  }
};

// Why the steps after these cannot be compared, where no tensor can say whether that is a bug.
std::optional<Finding> find_early_end(const Step& a, const Step& b, bool has_tensors);

Report conclude(const Run& a, const Run& b, const Scope& scope, DiffOutcome outcome);

}  // namespace rankscope::analysis
