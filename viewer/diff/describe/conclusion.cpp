#include "viewer/diff/describe/conclusion.h"

#include <fmt/format.h>

#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/noise/judge.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

void append(std::vector<Finding>& to, std::vector<Finding> findings, std::string_view prefix = {}) {
  for (Finding& finding : findings) {
    finding.message.insert(0, prefix);
    to.push_back(std::move(finding));
  }
}

// The steps of `other` that `run` should have too. A resumed run rightly lacks those before its
// first.
std::vector<int64_t> steps_lacking(const Run& run, const Run& other) {
  std::vector<int64_t> steps = without(other.steps(), run.steps());
  const int64_t first =
      find_integer(run.header().config(), trace::config_keys::first_step).value_or(0);
  const trace::StepSpans trimmed = trimmed_steps(run);
  std::erase_if(steps, [&](int64_t step) { return step < first || trimmed.contains(step); });
  return steps;
}

Finding describe_unplaced(const Uncompared::Tensors& unplaced, Severity severity) {
  return {.kind = Kind::config,
          .severity = severity,
          .message = fmt::format("The evidence is weaker: {} could not be compared, because it is "
                                 "not known how the ranks' pieces fit together",
                                 counted(unplaced.count, "tensor")),
          .details = unplaced.examples,
          .advice =
              "Describe the layout with rankscope record --rules FILE, or compare with a "
              "run in the same layout."};
}

// Each of these rules out the verdict `ok`.
std::vector<Finding> missing_evidence(const Run& a, const Run& b, const DiffOutcome& outcome) {
  std::vector<Finding> lacks;
  const auto lack = [&](std::string message, const char* advice) -> Finding& {
    return lacks.emplace_back(lack_of_evidence(std::move(message), advice));
  };
  append(lacks, find_gaps(a), "A: ");
  append(lacks, find_gaps(b), "B: ");
  if (outcome.failed()) return lacks;
  if (outcome.early_end) lacks.push_back(*outcome.early_end);
  append(lacks, outcome.unexamined.first, "A: ");
  append(lacks, outcome.unexamined.second, "B: ");
  for (const auto& [name, steps] :
       {std::pair{"B", steps_lacking(b, a)}, {"A", steps_lacking(a, b)}}) {
    if (steps.empty()) continue;
    lack(fmt::format("{} lacks {}", name, numbered("step", steps)),
         "Run both for the same number of steps.");
  }
  const auto& [absent, unplaced, covered] = outcome.uncompared;
  if (!outcome.settings.comparable) {
    lack("The traces' sketches were made with different keys, so they cannot be compared",
         "Record both runs with one version of Rankscope.");
  } else if (outcome.agreement.compared == 0 && unplaced.count == 0) {
    lack("The runs have no tensor in common",
         "Record both at the fingerprint level, with the same filters.");
  } else if (absent.count > 0) {
    const std::string message =
        counted(absent.count, "tensor") +
        " could not be compared, because one run has all or part of them and the other does not";
    lack(message, "Record both runs with the same level and filters.").details = absent.examples;
  }
  if (outcome.agreement.compared > 0 && !outcome.judged_a_step) {
    lack("The size limit left only steps that follow deleted ones",
         "Record with a larger --max-bytes.");
  }
  if (!covered) lacks.push_back(describe_unplaced(unplaced, Severity::warning));
  return lacks;
}

void add_notes(const Run& a, const Run& b, DiffOutcome& outcome) {
  std::vector<Finding>& findings = outcome.report.findings;
  const auto note = [&](std::string message, const char* advice) {
    findings.emplace_back(config_note(std::move(message), advice)).kind = Kind::divergence;
  };
  // Only the built-in runtime can follow another run's routing or weights.
  const bool hooked = b.header().recorded_by() == trace::RECORDED_BY_HOOKS;
  if (outcome.settings.versions) findings.push_back(*outcome.settings.versions);
  if (const auto filters = note_filters(b)) findings.push_back(*filters);
  if (const auto trimming = note_trimming(a)) append(findings, {*trimming}, "A: ");
  if (const auto trimming = note_trimming(b)) append(findings, {*trimming}, "B: ");
  append(findings, outcome.alignment_notes);
  const auto& [absent, unplaced, covered] = outcome.uncompared;
  if (unplaced.count > 0 && (covered || outcome.diverged))
    findings.push_back(describe_unplaced(unplaced, Severity::note));
  if (outcome.flipped_tokens > 0 && !outcome.warning) {
    note(fmt::format("Routers chose other experts {} between scores that tie within the noise; "
                     "that is harmless",
                     counted(outcome.flipped_tokens, "time")),
         hooked ? "To rule it out, compare both layouts in fp32."
                : "To rule it out, train B with --route-like A.");
  }
  if (const auto step = outcome.agreement.blind_from_step) {
    note(fmt::format("From step {} on the runs have drifted so far apart that an error of {:.0f}% "
                     "in one operation could hide",
                     *step, drift_limit * 100),
         hooked ? "To judge later steps, resume both runs from one checkpoint there, or use fp32."
                : "To judge later steps, record A with --level full and train B with "
                  "--weights-like A.");
  }
  if (outcome.unused_tolerances.empty()) return;
  findings.emplace_back(config_note("Some tolerances match no tensor")).details =
      outcome.unused_tolerances;
}

std::string describe_agreement(const DiffOutcome& outcome) {
  const bool identical = outcome.agreement.exact && !outcome.projected;
  std::string text = identical ? "are identical in every bit" : "are equivalent";
  if (outcome.trimmed) text += " in the steps that both hold";
  if (const auto step = outcome.agreement.blind_from_step) {
    text += fmt::format("{} as far as can be seen: from step {} on, drift hides bugs",
                        outcome.trimmed ? "," : "", *step);
  }
  return text;
}

}  // namespace

void Uncompared::Tensors::add(const Place& place) {
  if (++count <= 3) examples.push_back(describe(place));
}

std::optional<Finding> find_early_end(const Step& a, const Step& b, bool has_tensors) {
  if (a.metric(trace::metric_names::skipped).value_or(0) !=
      b.metric(trace::metric_names::skipped).value_or(0)) {
    return lack_of_evidence(fmt::format("Only one run's loss scaler skipped step {}, on a near "
                                        "overflow, so later steps cannot be compared",
                                        a.number),
                            "Run both with a lower, fixed loss scale.");
  }
  const double loss_a = a.metric(trace::metric_names::loss).value_or(0);
  const double loss_b = b.metric(trace::metric_names::loss).value_or(0);
  if (has_tensors || std::abs(loss_b - loss_a) <= 0.01 * std::abs(loss_a)) return std::nullopt;
  return lack_of_evidence(
      fmt::format(
          "In step {} the loss is {:.6g} in A and {:.6g} in B, and no tensor was recorded there",
          a.number, loss_a, loss_b),
      "Record both runs at the fingerprint level up to that step.");
}

Report conclude(const Run& a, const Run& b, DiffOutcome outcome) {
  Report& report = outcome.report;
  std::vector<Finding>& findings = report.findings;
  const std::vector<Finding> lacks = missing_evidence(a, b, outcome);
  const std::string runs =
      fmt::format("B ({}) and A ({})", b.describe_layout(), a.describe_layout());
  if (!outcome.reference_errors.empty()) {
    report.verdict = Verdict::failed;
    report.summary =
        has_error(findings) ? "Both runs fail." : "The reference fails, so it is no measure.";
  } else if (has_error(findings)) {
    report.verdict = Verdict::diverged;
    report.summary = runs + " diverge.";
  } else if (outcome.warning) {
    report.summary = runs + " differ more than healthy runs do, but that proves no bug.";
  } else if (!lacks.empty()) {
    report.summary =
        "No difference found, but the traces do not show enough to call the runs equivalent.";
  } else {
    report.verdict = Verdict::ok;
    report.summary = fmt::format("{} {}.", runs, describe_agreement(outcome));
  }

  for (Finding& error : outcome.reference_errors) {
    error.evidence.emplace_back("run", std::string("A"));
    error.of_reference = true;
  }
  append(findings, std::move(outcome.reference_errors), "The reference itself fails: ");
  // It can decide the verdict, so it goes before other warnings.
  if (outcome.warning) findings.insert(findings.begin(), *outcome.warning);
  if (auto& config = outcome.settings.config) {
    // Where the results differ, other settings explain that better than any tensor does.
    if (outcome.diverged) config->severity = Severity::error;
    findings.insert(findings.begin(), *config);
  }
  append(findings, lacks);
  add_notes(a, b, outcome);
  sort_by_severity(findings);
  outcome.agreement.unmatched = outcome.uncompared.absent.count + outcome.uncompared.unplaced.count;
  report.agreement = std::move(outcome.agreement);
  return std::move(report);
}

}  // namespace rankscope::analysis
