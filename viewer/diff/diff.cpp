#include "viewer/diff/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/diff/align/alignment.h"
#include "viewer/diff/align/merging.h"
#include "viewer/diff/describe/actions.h"
#include "viewer/diff/describe/settings.h"
#include "viewer/diff/noise/after_gap.h"
#include "viewer/diff/step_diff.h"
#include "viewer/explain/examiner.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/keys.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

Finding note(std::string message, std::string advice = {}) {
  return {.kind = Kind::divergence,
          .severity = Severity::note,
          .message = std::move(message),
          .advice = std::move(advice)};
}

void append(std::vector<Finding>& to, std::vector<Finding> findings, std::string_view prefix = {}) {
  for (Finding& finding : findings) {
    finding.message.insert(0, prefix);
    to.push_back(std::move(finding));
  }
}

void check_noise(const Run& reference, const Run& noise) {
  const SettingsComparison settings = compare_settings(reference, noise);
  const std::string folder = noise.reader().folder().string();
  if (settings.config) {
    throw InputError(fmt::format("--noise {} is no rerun of the reference. {}", folder,
                                 settings.config->message));
  }
  if (settings.repeatable) {
    throw InputError(fmt::format(
        "--noise {} repeats the reference exactly, so it shows no noise; train it with --nudge",
        folder));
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

// The tensors that both runs have, but whose pieces cannot be related.
struct Unplaced {
  int64_t count = 0;
  bool bridged = true;
  std::vector<std::string> first;

  void add(const StepResult& result) {
    count += std::ssize(result.unplaced);
    bridged = bridged && (result.unplaced.empty() || result.bridged);
    for (const Place& place : result.unplaced) {
      if (first.size() < 3) first.push_back(describe(place));
    }
  }

  [[nodiscard]] Finding finding(Severity severity) const {
    return {.kind = Kind::config,
            .severity = severity,
            .message = fmt::format("The evidence is weaker: {} could not be compared, because it "
                                   "is not known how the ranks' pieces fit together",
                                   counted(count, "tensor")),
            .details = first,
            .advice =
                "Describe the layout with rankscope record --rules FILE, or compare with a "
                "run in the same layout."};
  }
};

// A program may fuse kernels where nothing records what passes between them.
bool record_alike(const trace::Header& a, const trace::Header& b) {
  return a.level() == b.level() && a.filters().steps() == b.filters().steps() &&
         a.filters().sites() == b.filters().sites();
}

class RunDiff {
 public:
  RunDiff(const trace::Reader& a, const trace::Reader& b, const DiffOptions& options)
      : a_(Run::attempts(a).back()),
        b_(Run::attempts(b).back()),
        settings_(compare_settings(a_, b_)),
        options_(options),
        examiner_a_(a_),
        examiner_b_(b_),
        aligner_(settings_.same_layout),
        steps_(options.overrides) {
    if (options.noise != nullptr)
      check_noise(a_, noise_.emplace(Run::attempts(*options.noise).back()));
    trimmed_ = trimmed_steps(a_);
    const trace::StepSpans trimmed_b = trimmed_steps(b_);
    for (const trace::StepSpan& span : trimmed_b.spans()) trimmed_.add(span);
    agreement_.exact = options.exact || (settings_.repeatable && options.overrides.empty());
  }

  Report run() {
    std::vector<int64_t> common;
    std::ranges::set_intersection(a_.steps(), b_.steps(), std::back_inserter(common));
    if (options_.last_step)
      std::erase_if(common, [&](int64_t number) { return number > *options_.last_step; });
    common.resize(compare_steps(common));
    if (!has_error(report_.findings) && reference_errors_.empty() && !options_.last_step &&
        !stopped_) {
      examine_the_rest(a_, examiner_a_, common, reference_errors_);
      examine_the_rest(b_, examiner_b_, common, report_.findings);
    }
    a_.reader().verify();
    b_.reader().verify();
    conclude();
    return std::move(report_);
  }

 private:
  // Returns how many it got through.
  size_t compare_steps(const std::vector<int64_t>& steps) {
    StepView a(a_);
    StepView b(b_);
    std::optional<StepView> noise;
    if (noise_) noise.emplace(*noise_);
    const trace::StepSpans noise_lacks = noise_ ? trimmed_steps(*noise_) : trace::StepSpans();
    for (size_t i = 0; i < steps.size(); ++i) {
      if (options_.progress &&
          !options_.progress(static_cast<double>(i) / static_cast<double>(steps.size()))) {
        parting_ =
            lack_of_evidence(fmt::format("The comparison was stopped before step {}", steps[i]));
        stopped_ = true;
        return i;
      }
      const trace::StepSpan between{i == 0 ? 0 : steps[i - 1] + 1, steps[i] - 1};
      after_gap_ = between.first <= between.last && trimmed_.overlaps(between);
      if (after_gap_) {
        examine_alone(a, examiner_a_, between, reference_errors_);
        examine_alone(b, examiner_b_, between, report_.findings);
        if (has_error(report_.findings) || !reference_errors_.empty()) return i;
        examined_alone_.add(between);
      }
      parallel_for(2, [&](size_t run) { (run == 0 ? a : b).move_to(steps[i]); });
      const bool has_noise = noise && !noise_lacks.contains(steps[i]);
      if (has_noise) noise->move_to(steps[i]);
      compare_step(a, b, has_noise ? &*noise : nullptr);
      if (has_error(report_.findings) || !reference_errors_.empty() || parting_) return i + 1;
    }
    return steps.size();
  }

  // What one run still holds of the deleted steps may show where a later failure began.
  static void examine_alone(StepView& view, Examiner& examiner, trace::StepSpan span,
                            std::vector<Finding>& errors) {
    const std::vector<int64_t>& steps = view.run.steps();
    for (auto step = std::ranges::lower_bound(steps, span.first);
         step != steps.end() && *step <= span.last && !has_error(errors); ++step) {
      view.move_to(*step);
      for (Clue& clue : examiner.examine(view)) {
        if (is_error(clue)) errors.push_back(std::move(clue.finding));
      }
    }
  }

  void compare_step(const StepView& a, const StepView& b, const StepView* noise) {
    // What is missing decides how pieces are paired. Loading has verified this step's chunks.
    whole_ = a_.is_whole() && b_.is_whole();
    add_metrics(a.step, " A", report_.series);
    add_metrics(b.step, " B", report_.series);

    std::vector<Clue> differences;
    std::vector<Clue> own_a;
    std::vector<Clue> own_b;
    parallel_for(3, [&](size_t task) {
      if (task == 0 && settings_.comparable) differences = compare_tensors(a, b, noise);
      if (task == 1) own_a = examiner_a_.examine(a);
      if (task == 2) own_b = examiner_b_.examine(b);
    });
    if (const std::pair patterns(a.pattern(), b.pattern());
        std::exchange(compared_patterns_, patterns) != patterns) {
      for (Clue& clue : compare_decisions(a, b)) {
        if (noted_decisions_.insert(clue.finding.message).second)
          report_.findings.push_back(std::move(clue.finding));
      }
    }
    if (settings_.repeatable && whole_ && record_alike(a_.header(), b_.header()))
      add_action_difference(a, b, differences);
    if (after_gap_ && !differences.empty())
      differences = {difference_after_gap(std::move(differences.front()), b.step.number)};
    if (!agreement_.exact && trimmed_.overlaps({0, b.step.number})) {
      for (Clue& clue : differences)
        clue.finding.details.emplace_back("It may have begun in the deleted steps.");
    }

    for (Clue& clue : own_a) {
      if (is_error(clue)) reference_errors_.push_back(std::move(clue.finding));
    }
    // A reference that broke off or went wrong is no measure for what follows.
    diverged_ = reference_errors_.empty() && !differences.empty();
    if (!reference_errors_.empty()) differences.clear();
    for (Clue& clue : merge_clues(std::move(differences), std::move(own_b))) {
      report_.findings.push_back(std::move(clue.finding));
    }
  }

  std::vector<Clue> compare_tensors(const StepView& a, const StepView& b, const StepView* noise) {
    const int64_t number = b.step.number;
    const Circumstances circumstances{
        .exact = agreement_.exact,
        .first_step = number == a_.steps().front() && number == b_.steps().front(),
        .resumed = number == a_.steps().front() || number == b_.steps().front(),
        .sparse = !a_.header().filters().sites().empty() || !b_.header().filters().sites().empty(),
        .hooked = counts_samples(a_) || counts_samples(b_),
        .holes = !whole_};
    const Aligned aligned = aligner_.align(a, b);
    StepResult result = steps_.compare_step(aligned.a ? *aligned.a : a, aligned.b ? *aligned.b : b,
                                            aligner_.projected() ? nullptr : noise, circumstances,
                                            {settings_.same_layout && aligned.same_cut, whole_});
    if (after_gap_ && !agreement_.exact) judge_after_gap(result, number);
    unplaced_.add(result);
    if (!doubt_) doubt_ = std::move(result.doubt);
    agreement_.compared += result.compared;
    agreement_.unmatched += std::ssize(result.unmatched) + std::ssize(result.unplaced);
    for (const Place& place : result.unmatched) {
      if (first_unmatched_.size() < 3) first_unmatched_.push_back(describe(place));
    }
    // Flips that follow a wrong tensor are no noise.
    if (result.divergences.empty()) flipped_tokens_ += result.flipped_tokens;
    if (a.step.finished() && b.step.finished())
      parting_ = find_parting(a.step, b.step, result.compared > 0);
    if (result.compared == 0) return {};
    judged_a_step_ = judged_a_step_ || !after_gap_ || agreement_.exact;
    if (!agreement_.blind_from_step && result.divergences.empty() &&
        (result.parted || result.agreement.detectable_error > blinding_error)) {
      agreement_.blind_from_step = number;
    }
    agreement_.steps.push_back(std::move(result.agreement));
    agreement_.tensors = std::move(result.tensors);
    return std::move(result.divergences);
  }

  // The runs went separate ways where no tensor can say whether that is a bug.
  static std::optional<Finding> find_parting(const Step& a, const Step& b, bool has_tensors) {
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

  static void add_action_difference(const StepView& a, const StepView& b,
                                    std::vector<Clue>& differences) {
    std::optional<Clue> first;
    for (const RankStep& rank_step : b.step.rank_steps) {
      const RankStep* reference = a.step.rank_step_of(rank_step.rank());
      if (reference == nullptr || act_alike(*reference, rank_step)) continue;
      ActionComparison actions =
          compare_actions(*reference, rank_step, {.same_data = true, .same_rank = true});
      if (!actions.difference) continue;
      const uint64_t time = b.causality.time_of(actions.at);
      if (first && first->finding.message == actions.difference->message) {
        add_rank(first->finding.ranks, rank_step.rank());
      } else if (!first || time < first->time) {
        first = Clue{std::move(*actions.difference), time};
      }
    }
    // Other values lead to other sizes, so only an action that comes before them is a cause.
    if (first && (differences.empty() || first->time <= differences.front().time)) {
      differences.insert(differences.begin(), std::move(*first));
    }
  }

  // A failure in a step that the other run lacks, or outside any step, still counts.
  void examine_the_rest(const Run& run, Examiner& examiner, const std::vector<int64_t>& common,
                        std::vector<Finding>& errors) const {
    std::vector<int64_t> rest = without(run.steps(), common);
    std::erase_if(rest, [&](int64_t step) { return examined_alone_.contains(step); });
    std::vector<Finding> findings = examiner.examine_steps(rest);
    std::erase_if(findings,
                  [](const Finding& finding) { return finding.severity != Severity::error; });
    append(errors, std::move(findings));
  }

  [[nodiscard]] std::vector<Finding> find_lacks() const {
    std::vector<Finding> lacks;
    append(lacks, find_gaps(a_), "A: ");
    append(lacks, find_gaps(b_), "B: ");
    if (has_error(report_.findings) || !reference_errors_.empty()) return lacks;
    if (parting_) lacks.push_back(*parting_);
    append(lacks, examiner_a_.doubts(), "A: ");
    append(lacks, examiner_b_.doubts(), "B: ");
    for (const auto& [own, other, name] : {std::tuple{&a_, &b_, "B"}, {&b_, &a_, "A"}}) {
      const std::vector<int64_t> missing = steps_lacking(*other, *own);
      if (missing.empty()) continue;
      lacks.push_back(lack_of_evidence(fmt::format("{} lacks {}", name, numbered("step", missing)),
                                       "Run both for the same number of steps."));
    }
    if (!settings_.comparable) {
      lacks.push_back(lack_of_evidence(
          "The traces' sketches were made with different keys, so they cannot be compared",
          "Record both runs with one version of Rankscope."));
    } else if (agreement_.compared == 0 && unplaced_.count == 0) {
      lacks.push_back(
          lack_of_evidence("The runs have no tensor in common",
                           "Record both at the fingerprint level, with the same filters."));
    } else if (const int64_t absent = agreement_.unmatched - unplaced_.count; absent > 0) {
      lacks.push_back(lack_of_evidence(fmt::format("{} could not be compared, because one run has "
                                                   "all or part of them and the other does not",
                                                   counted(absent, "tensor")),
                                       "Record both runs with the same level and filters."));
      lacks.back().details = first_unmatched_;
    }
    if (agreement_.compared > 0 && !judged_a_step_) {
      lacks.push_back(lack_of_evidence("The size limit left only steps that follow deleted ones",
                                       "Record with a larger --max-bytes."));
    }
    if (!unplaced_.bridged) lacks.push_back(unplaced_.finding(Severity::warning));
    return lacks;
  }

  void add_notes() {
    std::vector<Finding>& findings = report_.findings;
    // Only the built-in runtime can follow another run's routing or weights.
    const bool hooked = counts_samples(b_);
    if (settings_.versions) findings.push_back(*settings_.versions);
    if (auto filters = note_filters(b_)) findings.push_back(std::move(*filters));
    for (const auto& [run, prefix] : {std::pair{&a_, "A: "}, {&b_, "B: "}}) {
      if (auto trimming = note_trimming(*run)) append(findings, {std::move(*trimming)}, prefix);
    }
    append(findings, aligner_.notes(diverged_));
    if (unplaced_.count > 0 && (unplaced_.bridged || diverged_))
      findings.push_back(unplaced_.finding(Severity::note));
    if (flipped_tokens_ > 0 && !doubt_) {
      findings.push_back(note(fmt::format("Routers chose other experts {} between scores that tie "
                                          "within the noise; that is harmless",
                                          counted(flipped_tokens_, "time")),
                              hooked ? "To rule it out, compare both layouts in fp32."
                                     : "To rule it out, train B with --route-like A."));
    }
    if (agreement_.blind_from_step) {
      findings.push_back(note(
          fmt::format("From step {} on the runs have drifted so far apart that an error of {:.0f}% "
                      "in one operation could hide",
                      *agreement_.blind_from_step, blinding_error * 100),
          hooked ? "To judge later steps, resume both runs from one checkpoint there, or use fp32."
                 : "To judge later steps, record A with --level full and train B with "
                   "--weights-like A."));
    }
    if (const auto unused = options_.overrides.unused(); !unused.empty()) {
      findings.push_back({.kind = Kind::config,
                          .severity = Severity::note,
                          .message = "Some tolerances match no tensor",
                          .details = unused});
    }
  }

  void conclude() {
    std::vector<Finding>& findings = report_.findings;
    const std::vector<Finding> lacks = find_lacks();
    const bool reference_failed = !reference_errors_.empty();
    const bool failed = has_error(findings);
    for (Finding& finding : reference_errors_) {
      finding.evidence.emplace_back("run", std::string("A"));
    }
    append(findings, std::move(reference_errors_), "The reference itself fails: ");
    // It can decide the verdict, so it goes before other warnings.
    if (doubt_) findings.insert(findings.begin(), *doubt_);
    if (settings_.config) {
      // Where the results differ, other settings explain that better than any tensor does.
      if (diverged_) settings_.config->severity = Severity::error;
      findings.insert(findings.begin(), *settings_.config);
    }
    append(findings, lacks);
    add_notes();
    sort_by_severity(findings);

    const std::string runs =
        fmt::format("B ({}) and A ({})", b_.describe_layout(), a_.describe_layout());
    if (reference_failed) {
      report_.verdict = Verdict::failed;
      report_.summary = failed ? "Both runs fail." : "The reference fails, so it is no measure.";
    } else if (failed) {
      report_.verdict = Verdict::diverged;
      report_.summary = runs + " diverge.";
    } else if (doubt_) {
      report_.summary = runs + " differ more than healthy runs do, but that proves no bug.";
    } else if (!lacks.empty()) {
      report_.summary =
          "No difference found, but the traces do not show enough to call the runs equivalent.";
    } else {
      report_.verdict = Verdict::ok;
      report_.summary =
          runs + (agreement_.exact && !aligner_.projected() ? " are identical in every bit"
                                                            : " are equivalent");
      if (!trimmed_.empty()) report_.summary += " in the steps that both hold";
      if (agreement_.blind_from_step) {
        if (!trimmed_.empty()) report_.summary += ',';
        report_.summary += fmt::format(" as far as can be seen: from step {} on, drift hides bugs",
                                       *agreement_.blind_from_step);
      }
      report_.summary += '.';
    }
    report_.agreement = std::move(agreement_);
  }

  const Run a_;
  const Run b_;
  std::optional<Run> noise_;
  SettingsComparison settings_;
  const DiffOptions& options_;
  Examiner examiner_a_;
  Examiner examiner_b_;
  Aligner aligner_;
  StepDiff steps_;
  std::optional<std::pair<uint64_t, uint64_t>> compared_patterns_;
  std::optional<Finding> parting_;
  std::optional<Finding> doubt_;
  trace::StepSpans trimmed_;  // from either run
  trace::StepSpans examined_alone_;
  bool after_gap_ = false;
  bool judged_a_step_ = false;
  bool whole_ = false;
  bool stopped_ = false;
  bool diverged_ = false;
  int64_t flipped_tokens_ = 0;
  std::vector<std::string> first_unmatched_;
  Unplaced unplaced_;
  std::set<std::string> noted_decisions_;
  std::vector<Finding> reference_errors_;
  Agreement agreement_;
  Report report_;
};

}  // namespace

Report diff(const trace::Reader& a, const trace::Reader& b, const DiffOptions& options) {
  return RunDiff(a, b, options).run();
}

}  // namespace rankscope::analysis
