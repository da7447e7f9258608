#include "viewer/diff/describe/conclusion.h"

#include <fmt/format.h>

#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/diff/noise/model.h"
#include "viewer/findings/coverage.h"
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

// The steps of `other` that `run` lacks although no size limit deleted them, in B's numbers. Adding
// a run's shift to those gives its own.
std::vector<int64_t> steps_lacking(const Run& run, int64_t shift, const Run& other,
                                   int64_t other_shift) {
  std::vector<int64_t> steps = without(shifted(other.steps(), shift - other_shift), run.steps());
  const trace::StepSpans trimmed = trimmed_steps(run);
  std::erase_if(steps, [&](int64_t step) { return trimmed.contains(step); });
  return shifted(std::move(steps), -shift);
}

std::vector<Finding> in_steps_of_b(std::vector<Finding> lacks_of_a, int64_t shift) {
  for (Finding& lack : lacks_of_a) {
    if (lack.unjudged && lack.unjudged->what == Unjudged::steps)
      lack.unjudged->numbers = shifted(std::move(lack.unjudged->numbers), -shift);
  }
  return lacks_of_a;
}

Finding describe_unplaced(const Uncompared::Tensors& unplaced, Severity severity) {
  return {.kind = Kind::config,
          .severity = severity,
          .message = fmt::format("The evidence is weaker: {} could not be compared, because it is "
                                 "not known how the ranks' pieces fit together",
                                 counted(unplaced.count, "tensor")),
          .details = unplaced.names,
          .advice =
              "Describe the layout with rankscope record --rules FILE, or compare with a "
              "run in the same layout."};
}

Finding describe_absent(const Uncompared::Tensors& absent) {
  Finding finding = lack_of_evidence(
      Unjudged{Unjudged::tensors, {}, absent.names},
      counted(absent.count, "tensor") +
          " could not be compared, because one run has all or part of them and the other does not",
      "Record both runs with the same level and filters, and compile both or neither.");
  finding.details = absent.names;
  return finding;
}

Finding describe_blunt_steps(const DiffOutcome& outcome) {
  const StepAgreement& first = outcome.first_blunt;
  const Noise& noise = outcome.first_blunt_noise;
  // Rounding alone is not mended by the weights that would mend later steps.
  const bool is_rounding = !noise.drifted && !noise.flipped;
  const bool forward = first.detectable_error > most_hidden_error;
  Finding finding = lack_of_evidence(
      Unjudged{Unjudged::steps, outcome.blunt_steps},
      fmt::format("{} could not be judged: {} would hide an error of {:.0f}% in one operation",
                  numbered("Step", outcome.blunt_steps),
                  noise.drifted   ? "the runs have drifted apart, which"
                  : noise.flipped ? "routers chose other experts between ties, which"
                                  : "rounding",
                  100 * most_hidden_error),
      advise_sharpening(is_rounding ? noise : outcome.noise));
  finding.kind = Kind::divergence;
  finding.details = {fmt::format("In step {}, the noisiest tensor is {}.", first.step,
                                 forward ? first.bluntest : first.bluntest_backward)};
  return finding;
}

// Each of these rules out the verdict `ok`.
std::vector<Finding> missing_evidence(const Run& a, const Run& b, const Scope& scope,
                                      const DiffOutcome& outcome) {
  std::vector<Finding> lacks;
  const auto lack = [&](std::string message, const char* advice) -> Finding& {
    return lacks.emplace_back(lack_of_evidence(std::move(message), advice));
  };
  const int64_t shift = outcome.shift();
  append(lacks, in_steps_of_b(outcome.scope_in_a.gaps_of(a), shift), "A: ");
  append(lacks, scope.gaps_of(b), "B: ");
  const auto& [absent, unplaced, covered, evaluation] = outcome.uncompared;
  if (outcome.failed()) {
    if (absent.count > 0) lacks.emplace_back(describe_absent(absent)).severity = Severity::note;
    return lacks;
  }
  if (!outcome.blunt_steps.empty()) lacks.push_back(describe_blunt_steps(outcome));
  if (outcome.early_end) lacks.push_back(*outcome.early_end);
  append(lacks, in_steps_of_b(outcome.unexamined.first, shift), "A: ");
  append(lacks, outcome.unexamined.second, "B: ");
  // A resumed run rightly lacks the steps before its first.
  const int64_t first = outcome.resumption ? outcome.resumption->step_in_b : 0;
  for (auto [name, steps] :
       {std::pair{"B", steps_lacking(b, 0, a, shift)}, {"A", steps_lacking(a, shift, b, 0)}}) {
    std::erase_if(steps,
                  [&](int64_t step) { return step < first || !scope.steps().contains(step); });
    if (steps.empty()) continue;
    lack(fmt::format("{} lacks {}", name, numbered("step", steps)),
         "Run both for the same number of steps.")
        .unjudged = {Unjudged::steps, steps};
  }
  if (!outcome.settings.comparable) {
    lack("The traces' sketches were made with different keys, so they cannot be compared",
         "Record both runs with one version of Rankscope.");
  } else if (!scope.steps_text().empty() && outcome.report.coverage.steps.empty()) {
    lacks.push_back(scope.lack_of_steps());
  } else if (outcome.agreement.compared == 0 && unplaced.count == 0) {
    lack("The runs have no tensor in common",
         "Record both at the fingerprint level, with the same filters.");
  } else if (absent.count > 0) {
    lacks.push_back(describe_absent(absent));
  }
  if (!covered) {
    lacks.emplace_back(describe_unplaced(unplaced, Severity::warning)).unjudged = {
        Unjudged::tensors, {}, unplaced.names};
  }
  return lacks;
}

void add_notes(const Run& b, DiffOutcome& outcome) {
  std::vector<Finding>& findings = outcome.report.findings;
  if (outcome.resumption) findings.push_back(outcome.resumption->note());
  if (outcome.settings.versions) findings.push_back(*outcome.settings.versions);
  if (const auto filters = note_filters(b)) findings.push_back(*filters);
  append(findings, outcome.alignment_notes);
  const auto& [absent, unplaced, covered, evaluation] = outcome.uncompared;
  if (evaluation) {
    Finding& note = findings.emplace_back(config_note(
        "Evaluation passes are not compared across layouts, which may divide them in any way",
        "To compare them too, record the reference in the same layout."));
    note.evidence = {{not_recorded_key, std::vector{note.message}}};
  }
  if (unplaced.count > 0 && (covered || outcome.diverged))
    findings.push_back(describe_unplaced(unplaced, Severity::note));
  if (outcome.flipped_tokens > 0 && !outcome.warning && outcome.blunt_steps.empty()) {
    findings
        .emplace_back(config_note(
            fmt::format("Routers chose other experts {} between scores that tie within the noise; "
                        "that is harmless",
                        counted(outcome.flipped_tokens, "time")),
            advise_sharpening({.hooked = outcome.noise.hooked, .flipped = true})))
        .kind = Kind::divergence;
  }
  if (outcome.unused_tolerances.empty()) return;
  findings.emplace_back(config_note("Some tolerances match no tensor")).details =
      outcome.unused_tolerances;
}

std::string describe_agreement(const DiffOutcome& outcome) {
  const bool identical = outcome.agreement.exact && !outcome.projected;
  std::string text = identical ? "are identical in every bit" : "are equivalent";
  if (!outcome.report.coverage.scope.empty())
    text += " in " + numbered("step", outcome.report.coverage.steps);
  if (outcome.uncompared.evaluation) text += ", evaluation aside";
  return text;
}

}  // namespace

void Uncompared::Tensors::add(const Place& place) {
  constexpr size_t most_names = 20;
  ++count;
  const std::string name = fmt::format("{} of {}", place.tensor, place.site);
  if (names.size() < most_names && std::ranges::count(names, name) == 0) names.push_back(name);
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

Report conclude(const Run& a, const Run& b, const Scope& scope, DiffOutcome outcome) {
  Report& report = outcome.report;
  std::vector<Finding>& findings = report.findings;
  const std::vector<int64_t> steps = std::move(report.coverage.steps);
  report.coverage = scope.coverage_of(b);
  report.coverage.steps = steps;
  report.coverage.tensors = outcome.agreement.compared;
  const std::vector<Finding> lacks = missing_evidence(a, b, scope, outcome);
  const bool reference_fails = !outcome.reference_errors.empty();
  const bool b_fails = has_error(findings);
  for (Finding& error : outcome.reference_errors) {
    error.evidence.emplace_back("run", std::string("A"));
    error.of_reference = true;
  }
  append(findings, std::move(outcome.reference_errors), "The reference itself fails: ");
  // It can decide the verdict, so it goes before other warnings.
  if (outcome.warning) {
    outcome.warning->unjudged = {Unjudged::steps, outcome.suspicious_steps};
    findings.insert(findings.begin(), *outcome.warning);
  }
  if (auto& config = outcome.settings.config) {
    // Where the results differ, other settings explain that better than any tensor does.
    if (outcome.diverged) config->severity = Severity::error;
    findings.insert(findings.begin(), *config);
  }
  append(findings, lacks);
  add_notes(b, outcome);
  decide_verdict(report, reference_fails ? Verdict::failed : Verdict::diverged);
  const std::string runs =
      fmt::format("B ({}) and A ({})", b.describe_layout(), a.describe_layout());
  if (reference_fails) {
    report.summary = b_fails ? "Both runs fail." : "The reference fails, so it is no measure.";
  } else if (b_fails) {
    report.summary = runs + " diverge.";
  } else if (outcome.warning) {
    report.summary = runs + " differ more than expected, but that proves no bug.";
  } else if (report.verdict == Verdict::ok) {
    report.summary = fmt::format("{} {}.", runs, describe_agreement(outcome));
  } else {
    report.summary =
        "No difference found, but the traces do not show enough to call the runs equivalent.";
  }
  if (outcome.resumption) report.summary += fmt::format(" {}.", outcome.resumption->note().message);
  outcome.agreement.unmatched = outcome.uncompared.absent.count + outcome.uncompared.unplaced.count;
  report.agreement = std::move(outcome.agreement);
  return std::move(report);
}

}  // namespace rankscope::analysis
