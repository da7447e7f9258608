#include <fmt/core.h>

#include <algorithm>

#include "viewer/findings/phrases.h"
#include "viewer/logs/suspects.h"

namespace rankscope::logs {
namespace {

using namespace analysis;

// A loss scaler that starts at 2^32 and halves each step has come down by then.
constexpr int64_t longest_scaler_search = 32;

constexpr int64_t zeros_that_matter = 5;

bool ends_in_zeros(const Series& series) {
  return std::ssize(series.values) >= zeros_that_matter &&
         std::count(series.values.end() - zeros_that_matter, series.values.end(), 0.0) ==
             zeros_that_matter;
}

// Only a cross-entropy cannot be negative, and only Megatron's name says that the loss is one.
bool is_impossible(const Steps& steps) {
  return steps.last && StrContains(steps.last->quote.text, "lm loss: -");
}

// A step line shows a value reduced over ranks, so the rank that prints it is not blamed.
Suspect suspect_from(const LoggedJob& job, const BadValues& values, Severity severity,
                     std::string message) {
  Suspect suspect{.role = Role::symptom, .quote = values.first.quote};
  Finding& finding = suspect.finding;
  finding.kind = Kind::non_finite;
  finding.severity = severity;
  finding.confidence = Confidence::likely;
  finding.place.step = values.first.step;
  finding.message = std::move(message);
  if (values.first.quote.line > 0) add_quote(job, suspect, values.first.quote);
  add_evidence(suspect, "count", values.count);
  if (severity == Severity::error) {
    suspect.unknown = "The rank and the operation that made the first NaN or Inf.";
    finding.advice = job.fill("Find it, with its token: {record}");
    if (job.setting("context_parallel_size") > 1)
      finding.advice +=
          job.fill(". Without a rerun, list CP shards that hold no counted token: {check}");
  }
  return suspect;
}

}  // namespace

std::vector<Suspect> judge_steps(const LoggedJob& job) {
  const Steps& steps = job.log.steps;
  const bool scaled = steps.scaled || job.saw("overflow") || job.saw("half-precision");
  const int64_t lasting = steps.lasting_bad_norm.count;
  std::vector<Suspect> suspects;
  if (steps.bad_loss.count > 0) {
    Suspect suspect =
        suspect_from(job, steps.bad_loss, Severity::error, "The loss became NaN or Inf");
    suspect.finding.place.tensor = "loss";
    if (steps.before_bad_loss)
      suspect.finding.details.push_back("Before that: " + job.cite(steps.before_bad_loss->quote));
    suspects.push_back(std::move(suspect));
  } else if (lasting > 0 && steps.zero_loss) {
    suspects.push_back(
        suspect_from(job, steps.lasting_bad_norm, Severity::error,
                     "The gradient norm is NaN and the loss shows as 0, which is how "
                     "trainers print a NaN loss or a batch without counted tokens"));
  } else if (lasting > (scaled ? longest_scaler_search : 1)) {
    suspects.push_back(suspect_from(job, steps.lasting_bad_norm, Severity::error,
                                    fmt::format("The gradient norm is NaN or Inf in the last {}",
                                                counted(lasting, "step line"))));
  } else if (steps.nan_iterations.count > 0) {
    suspects.push_back(suspect_from(job, steps.nan_iterations,
                                    scaled ? Severity::warning : Severity::error,
                                    "Megatron counted iterations whose loss was NaN or Inf"));
  } else if (steps.bad_norm.count > 0) {
    suspects.push_back(suspect_from(job, steps.bad_norm,
                                    scaled ? Severity::note : Severity::warning,
                                    fmt::format("The gradient norm was NaN or Inf in {}, which is "
                                                "normal only under an fp16 loss scaler",
                                                counted(steps.bad_norm.count, "step line"))));
  }
  if (suspects.empty() && steps.last && ends_in_zeros(steps.loss) &&
      (steps.grad_norm.values.empty() || ends_in_zeros(steps.grad_norm))) {
    suspects.push_back(suspect_from(
        job, {zeros_that_matter, *steps.last}, Severity::warning,
        "The loss stays exactly 0, so the model learns nothing: perhaps no token is counted"));
    suspects.back().finding.kind = Kind::contract;
    suspects.back().finding.advice =
        job.fill("Look for samples without counted tokens: {check_data}");
  }
  if (suspects.empty() && is_impossible(steps)) {
    suspects.push_back(suspect_from(job, {1, *steps.last}, Severity::warning,
                                    "The language-model loss is negative, which a cross-entropy "
                                    "under a mask of 0 and 1 never is"));
    suspects.back().finding.kind = Kind::contract;
    suspects.back().finding.advice = job.fill("Find where the mask was last valid: {record}");
  }
  if (steps.bad_evaluation.count > 0 && steps.bad_loss.count == 0) {
    suspects.push_back(suspect_from(
        job, steps.bad_evaluation, Severity::warning,
        "An evaluation loss is NaN or Inf, as a sample without counted tokens makes it"));
  }
  return suspects;
}

}  // namespace rankscope::logs
