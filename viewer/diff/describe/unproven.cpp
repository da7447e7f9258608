#include "viewer/diff/describe/divergence.h"

#include <fmt/format.h>

namespace rankscope::analysis {
namespace {

constexpr const char* use_fp32 = "To settle it, compare both layouts in fp32.";
constexpr const char* resume_both =
    "To settle it, resume both runs from one checkpoint, without --max-bytes.";

Finding as_warning(Finding finding, const char* advice) {
  finding.severity = Severity::warning;
  finding.confidence = Confidence::unknown;
  finding.advice = advice;
  return finding;
}

}  // namespace

Finding describe_suspicion(const Suspicion& suspicion, bool hooked) {
  Finding finding{
      .kind = Kind::divergence, .place = suspicion.place, .evidence = {{"error", suspicion.error}}};
  Place& place = finding.place;
  if (suspicion.cause == Suspicion::outlier_token) {
    const Token token = Token::from_key(suspicion.token);
    finding.message = fmt::format(
        "In {} of {}, sample {}, position {} is off by {:.2g} times the size of a typical token. "
        "That is hard to explain by rounding",
        place.tensor, place.site, token.sample, token.position, suspicion.error);
    finding.details = {
        "The tensor as a whole is within the noise. Single tokens are recorded for only some "
        "tensors, so the cause may lie a few operations earlier."};
    finding.evidence.insert(finding.evidence.end(), {{"earlier_error", suspicion.baseline},
                                                     {"sample", token.sample},
                                                     {"position", token.position}});
    return as_warning(std::move(finding), use_fp32);
  }
  if (suspicion.cause == Suspicion::expert_gradients) place.tensor = "the weights' gradients";
  const bool drift = suspicion.cause == Suspicion::beyond_drift;
  finding.message = fmt::format(
      "The runs differ by {:.1e} in {} of {}, from inputs that differ by {:.1e}. That is hard to "
      "explain by {}",
      suspicion.error, place.tensor, place.site, suspicion.baseline,
      drift ? "drift" : "the routers' flips");
  finding.evidence.emplace_back("input_error", suspicion.baseline);
  const char* follow = drift ? "Calibrate with --noise, or train B with --weights-like A."
                             : "To settle it, train B with --route-like A.";
  return as_warning(std::move(finding), hooked ? use_fp32 : follow);
}

Finding describe_bits_after_gap(const Finding& first, int64_t step) {
  return {.kind = Kind::divergence,
          .confidence = Confidence::unknown,
          .place = {.step = step},
          .message = fmt::format("The runs differ in step {}, the first after those that the size "
                                 "limit deleted, so it is not known where that began",
                                 step),
          .details = {fmt::format("What remains shows: {}.", first.message)},
          .advice = "Record both runs with a larger --max-bytes, or bisect with --trace-steps."};
}

Finding describe_sudden_after_gap(Finding divergence) {
  divergence.message += ". After the deleted steps, that may be drift or a bug";
  return as_warning(std::move(divergence), resume_both);
}

Finding describe_distance_after_gap(const StepAgreement& agreement) {
  return as_warning({.kind = Kind::divergence,
                     .place = {.step = agreement.step},
                     .message = fmt::format("After the deleted steps the runs differ by {:.1e}, in "
                                            "{}. That may be drift or a bug",
                                            agreement.worst_error, agreement.worst_tensor),
                     .evidence = {{"error", agreement.worst_error}}},
                    resume_both);
}

}  // namespace rankscope::analysis
