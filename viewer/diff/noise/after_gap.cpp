#include "viewer/diff/noise/after_gap.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "viewer/explain/clues.h"

namespace rankscope::analysis {
namespace {

// Drift reaches a tensor through its inputs.
bool is_sudden(const Clue& clue) {
  constexpr double most_gain = 32;
  constexpr double least_error = 1e-4;
  const auto fact = [&](std::string_view key) {
    const Evidence& evidence = clue.finding.evidence;
    const auto entry = std::ranges::find(evidence, key, &Evidence::value_type::first);
    return entry == evidence.end() ? 0.0 : std::get<double>(entry->second);
  };
  return fact("relative_error") > std::max(most_gain * fact("input_error"), least_error);
}

}  // namespace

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
  std::vector<Clue> differences = std::exchange(result.divergences, {});
  result.doubt.reset();
  StepAgreement& agreement = result.agreement;
  agreement.detectable_error = std::max(agreement.detectable_error, close);
  constexpr const char* advice =
      "To settle it, resume both runs from one checkpoint, without --max-bytes.";
  if (const auto sudden = std::ranges::find_if(differences, is_sudden);
      sudden != differences.end()) {
    Finding& doubt = result.doubt.emplace(std::move(sudden->finding));
    doubt.severity = Severity::warning;
    doubt.confidence = Confidence::unknown;
    doubt.message += ". After the deleted steps, that may be drift or a bug";
    doubt.advice = advice;
    if (!doubt.ranks.empty()) leave_open(doubt, Ranks(doubt.ranks));
    return;
  }
  if (agreement.worst_error <= close) return;
  result.doubt = {.kind = Kind::divergence,
                  .severity = Severity::warning,
                  .confidence = Confidence::unknown,
                  .place = {.step = step},
                  .message = fmt::format(
                      "After the deleted steps the runs differ by {:.1e}, in {}. That may be "
                      "drift or a bug",
                      agreement.worst_error, agreement.worst_tensor),
                  .evidence = {{"error", agreement.worst_error}},
                  .advice = advice};
}

}  // namespace rankscope::analysis
