#include "viewer/analysis/diff/after_gap.h"

#include <fmt/format.h>

#include <algorithm>

namespace rankscope::analysis {

Clue difference_after_gap(Clue first, int64_t step) {
  first.finding = {
      .kind = Kind::divergence,
      .confidence = Confidence::unknown,
      .place = {.step = step},
      .message =
          fmt::format("The runs differ in step {}, the first after those that the size limit "
                      "deleted, so it is not known where that began",
                      step),
      .details = {fmt::format("What remains shows: {}.", first.finding.message)},
      .advice = "Record both runs with a larger --max-bytes, or bisect with --trace-steps."};
  return first;
}

void judge_after_gap(StepResult& result, int64_t step) {
  constexpr double close = 0.01;
  result.divergences.clear();
  result.doubt.reset();
  StepAgreement& agreement = result.agreement;
  agreement.detectable_error = std::max(agreement.detectable_error, close);
  if (agreement.worst_error <= close) return;
  result.doubt = {
      .kind = Kind::divergence,
      .severity = Severity::warning,
      .confidence = Confidence::unknown,
      .place = {.step = step},
      .message =
          fmt::format("After the deleted steps the runs differ by {:.1e}, in {}. That may be "
                      "drift or a bug",
                      agreement.worst_error, agreement.worst_tensor),
      .evidence = {{"error", agreement.worst_error}},
      .advice = "To settle it, resume both runs from one checkpoint, without --max-bytes."};
}

}  // namespace rankscope::analysis
