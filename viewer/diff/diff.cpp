#include "viewer/diff/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/diff/align/alignment.h"
#include "viewer/diff/describe/actions.h"
#include "viewer/diff/describe/divergence.h"
#include "viewer/diff/measure/unseen.h"
#include "viewer/diff/step_diff.h"
#include "viewer/explain/examiner.h"
#include "viewer/explain/explain.h"
#include "viewer/findings/coverage.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/tails.h"
#include "viewer/model/trimming.h"
#include "viewer/resume/carried.h"
#include "viewer/resume/seam.h"

namespace rankscope::analysis {
namespace {

void check_noise(const Run& reference, const Run& noise) {
  const SettingsComparison settings = compare_settings(reference, noise);
  const std::string folder = noise.reader().folder().string();
  if (settings.config) {
    throw InputError(fmt::format("--noise {} is no rerun of the reference. {}", folder,
                                 settings.config->message));
  }
  // A plain rerun shows little noise or none, and healthy runs would then seem to diverge.
  if (find_integer(noise.header().layout(), trace::layout_keys::nudge) != 1)
    throw InputError(fmt::format("--noise {} shows no noise; run it again with --nudge", folder));
}

// A program may fuse kernels where nothing records what passes between them.
bool record_alike(const trace::Header& a, const trace::Header& b) {
  return a.level() == b.level() && a.filters().steps() == b.filters().steps() &&
         a.filters().sites() == b.filters().sites();
}

// Joins what the comparison found with what run b shows by itself, and drops what both say.
std::vector<Clue> merge_clues(std::vector<Clue> differences, std::vector<Clue> own) {
  // Only the reference shows which of two replicas is the wrong one. Anything else that b proves by
  // itself says more than that a tensor differs.
  std::erase_if(own, [&](const Clue& clue) {
    return (clue.finding.kind == Kind::replica_mismatch ||
            clue.finding.confidence != Confidence::proven) &&
           std::ranges::any_of(differences, [&](const Clue& other) {
             return are_errors_at_one_site(clue, other) && !other.finding.ranks.empty();
           });
  });
  for (Clue& clue : own) {
    std::erase_if(differences, [&](const Clue& other) {
      if (!are_errors_at_one_site(clue, other)) return false;
      clue.time = std::min(clue.time, other.time);
      return true;
    });
  }
  // The differences are in the order of the dataflow already, which is finer than logical time.
  std::ranges::stable_sort(own, {}, &Clue::time);
  std::vector<Clue> merged;
  auto next = own.begin();
  for (Clue& difference : differences) {
    for (; next != own.end() && next->time <= difference.time; ++next)
      merged.push_back(std::move(*next));
    merged.push_back(std::move(difference));
  }
  std::move(next, own.end(), std::back_inserter(merged));
  return merged;
}

// One of the two runs, in its own step numbers, with what it shows by itself.
struct OwnChecks {
  OwnChecks(const Run& own, const Scope& steps, std::vector<Finding>& found)
      : run(own), scope(steps), errors(found) {}

  void examine_alone(StepView& view, trace::StepSpan span) {
    const std::vector<int64_t> steps = scope.steps_of(run);
    for (auto step = std::ranges::lower_bound(steps, span.first);
         step != steps.end() && *step <= span.last && !has_error(errors); ++step) {
      if (examined_alone.contains(*step)) continue;
      for (Clue& clue : examiner.examine(view, *step)) {
        if (is_error(clue)) errors.push_back(std::move(clue.finding));
      }
    }
    if (span.last >= 0) examined_alone.add({std::max<int64_t>(span.first, 0), span.last});
  }

  // A failure in a step that the other run lacks, or outside any step, still counts.
  void examine_the_rest(const std::vector<int64_t>& common) {
    std::vector<int64_t> rest = without(scope.steps_of(run), common);
    std::erase_if(rest, [&](int64_t step) { return examined_alone.contains(step); });
    for (Finding& finding : examiner.examine_steps(rest)) {
      if (finding.severity == Severity::error) errors.push_back(std::move(finding));
    }
  }

  const Run& run;
  const Scope& scope;
  std::vector<Finding>& errors;
  Examiner examiner{run, scope};
  trace::StepSpans examined_alone;
};

// Walks the steps that both runs hold, until the first error. Steps have the numbers of b.
class RunDiff {
 public:
  RunDiff(const Run& a, const Run& b, const DiffOptions& options)
      : a_(without_aborted_results(a)), b_(without_aborted_results(b)), options_(options) {
    if (options.noise != nullptr)
      check_noise(a_, noise_.emplace(Run::attempts(*options.noise).back()));
    const trace::StepSpans trimmed_a = trimmed_steps(a_);
    for (const trace::StepSpan& span : trimmed_a.spans()) {
      const std::vector<int64_t> ends = shifted({span.first, span.last}, -shift_);
      if (!ends.empty()) trimmed_.add({ends.size() == 2 ? ends.front() : 0, ends.back()});
    }
    outcome_.agreement.exact =
        options.exact || (outcome_.settings.repeatable && options.overrides.empty());
  }

  Report run() {
    std::vector<int64_t> common;
    std::ranges::set_intersection(shifted(a_.steps(), -shift_), b_.steps(),
                                  std::back_inserter(common));
    if (options_.last_step)
      std::erase_if(common, [&](int64_t number) { return number > *options_.last_step; });
    while (!common.empty() && !scope_.steps().contains(common.back())) common.pop_back();
    const bool checks_seam = outcome_.resumption && !options_.last_step;
    if (checks_seam) examine_before_resume();
    common.resize(outcome_.failed() ? 0 : compare_steps(common));
    if (checks_seam && !stopped_ && outcome_.reference_errors.empty()) name_faults_of_resume();
    if (!outcome_.failed() && !options_.last_step && !stopped_) {
      own_a_.examine_the_rest(shifted(common, shift_));
      own_b_.examine_the_rest(common);
    }
    for (Series& series : outcome_.report.series) {
      if (series.name.ends_with(" A")) series.steps = shifted(std::move(series.steps), -shift_);
    }
    a_.reader().verify();
    b_.reader().verify();
    outcome_.unexamined = {own_a_.examiner.gaps(), own_b_.examiner.gaps()};
    outcome_.alignment_notes = aligner_.notes(outcome_.diverged);
    if (noise_ && aligner_.projected()) {
      outcome_.alignment_notes.push_back(
          config_note("--noise was not used where the runs order their samples differently",
                      "Give both runs the same sampler."));
    }
    outcome_.unused_tolerances = options_.overrides.unused();
    outcome_.projected = aligner_.projected();
    return conclude(a_, b_, scope_, std::move(outcome_));
  }

 private:
  [[nodiscard]] bool is_over() const { return outcome_.failed() || outcome_.early_end; }

  // The views keep the first steps, which most runs then compare.
  DiffOutcome align_steps() {
    DiffOutcome outcome{.settings = compare_settings(a_, b_), .scope_in_a = scope_};
    outcome.resumption = find_stated_resumption(track_a_, track_b_);
    if (outcome.resumption || !outcome.settings.comparable || a_.steps().empty() ||
        b_.steps().empty() || a_.steps().front() != b_.steps().front())
      return outcome;
    StepView::move_together({view_a_.get(), view_b_.get()}, b_.steps().front());
    parallel_for(2, [&](size_t i) { i == 0 ? track_a_.keep(*view_a_) : track_b_.keep(*view_b_); });
    outcome.resumption = find_resumption(track_a_, track_b_);
    if (!outcome.resumption && options_.noise == nullptr) loaded_step_ = b_.steps().front();
    if (outcome.resumption) {
      view_a_ = std::make_unique<StepView>(a_);
      view_b_ = std::make_unique<StepView>(b_);
    }
    if (outcome.shift() != 0 && !scope_.steps_text().empty())
      outcome.scope_in_a = Scope(spell_steps(shifted(scope_.steps_of(b_), outcome.shift())));
    return outcome;
  }

  // In a view of its own, or the first step that is compared would have inputs that were not.
  void examine_before_resume() {
    OwnChecks& whole = outcome_.resumption->of_a ? own_b_ : own_a_;
    StepView view(whole.run);
    whole.examine_alone(view, {0, outcome_.resumption->junction.step - 1});
  }

  // What a checkpoint failed to carry over says more than the tensors that then differ.
  void name_faults_of_resume() {
    const Resumption& resumption = *outcome_.resumption;
    const resume::Seam seam{resumption.of_a ? track_b_ : track_a_,
                            resumption.of_a ? track_a_ : track_b_, resumption.junction};
    std::vector<Finding>& findings = outcome_.report.findings;
    std::vector<Finding> faults = resume::find_faults(seam);
    const auto first = std::ranges::find(findings, Severity::error, &Finding::severity);
    if (outcome_.diverged && outcome_.settings.same_layout && first != findings.end() &&
        first->place.step == resumption.step_in_b && first->place.phase == Phase::forward) {
      if (auto random = resume::find_lost_random_state(seam)) faults.push_back(std::move(*random));
    }
    for (Finding& fault : faults) {
      if (resumption.of_a) *fault.place.step -= shift_;
      // The comparison names a setting that merely differs.
      if (fault.severity != Severity::error || !scope_.steps().contains(*fault.place.step))
        continue;
      resume::insert_cause(std::move(fault), findings);
      outcome_.diverged = true;
    }
  }

  // `views` begins with b's.
  void move_views(const std::vector<StepView*>& views, int64_t step) {
    if (std::exchange(loaded_step_, std::nullopt) == step) return;
    if (shift_ == 0) return StepView::move_together(views, step);
    views.front()->move_to(step);
    StepView::move_together({views.begin() + 1, views.end()}, step + shift_);
  }

  // Returns how many it got through.
  size_t compare_steps(const std::vector<int64_t>& steps) {
    StepView& a = *view_a_;
    StepView& b = *view_b_;
    std::optional<StepView> noise;
    if (noise_) noise.emplace(*noise_);
    const trace::StepSpans noise_lacks = noise_ ? trimmed_steps(*noise_) : trace::StepSpans();
    for (size_t i = 0; i < steps.size(); ++i) {
      if (options_.progress &&
          !options_.progress(static_cast<double>(i) / static_cast<double>(steps.size()))) {
        outcome_.early_end =
            lack_of_evidence(fmt::format("The comparison was stopped before step {}", steps[i]));
        stopped_ = true;
        return i;
      }
      const trace::StepSpan between{i == 0 ? 0 : steps[i - 1] + 1, steps[i] - 1};
      const bool after_gap = between.first <= between.last && trimmed_.overlaps(between);
      if (after_gap) {
        // What one run still holds of the deleted steps may show where a later failure began.
        own_a_.examine_alone(a, {between.first + shift_, between.last + shift_});
        own_b_.examine_alone(b, between);
        if (outcome_.failed()) return i;
      }
      const bool has_noise = noise && !noise_lacks.contains(steps[i] + shift_);
      std::vector<StepView*> views{&b, &a};
      if (has_noise) views.push_back(&*noise);
      move_views(views, steps[i]);
      const Circumstances circumstances = circumstances_of(steps[i], after_gap);
      if (scope_.steps().contains(steps[i])) {
        do {
          compare_views(a, b, has_noise ? &*noise : nullptr, circumstances);
        } while (!is_over() && std::ranges::all_of(views, &StepView::next_part));
      } else if (outcome_.settings.comparable) {
        // Later steps need the errors of its weights and of the optimizer's state.
        Uncompared ignored;
        judge_step(a, b, nullptr, circumstances, ignored);
        left_out_steps_ = true;
      }
      if (is_over()) return i + 1;
    }
    return steps.size();
  }

  [[nodiscard]] Circumstances circumstances_of(int64_t step, bool after_gap) const {
    return {
        .exact = outcome_.agreement.exact,
        .first_step = step + shift_ == a_.steps().front() && step == b_.steps().front(),
        .resumed = step + shift_ == a_.steps().front() || step == b_.steps().front(),
        .sparse = !a_.header().filters().sites().empty() || !b_.header().filters().sites().empty(),
        .hooked = a_.header().recorded_by() == trace::RECORDED_BY_HOOKS ||
                  b_.header().recorded_by() == trace::RECORDED_BY_HOOKS,
        // What is missing decides how pieces are paired. Loading has verified this step's chunks.
        .incomplete = !a_.is_whole() || !b_.is_whole(),
        .after_gap = after_gap};
  }

  void compare_views(const StepView& a, const StepView& b, const StepView* noise,
                     const Circumstances& circumstances) {
    const int64_t number = b.step.number;
    std::vector<Finding>& findings = outcome_.report.findings;
    if (b.part() == 0) {
      add_metrics(a.step, " A", outcome_.report.series);
      add_metrics(b.step, " B", outcome_.report.series);
    }

    std::vector<Clue> differences;
    std::vector<Clue> own_a;
    std::vector<Clue> own_b;
    parallel_for(3, [&](size_t task) {
      if (task == 0 && outcome_.settings.comparable)
        differences = compare_tensors(a, b, noise, circumstances);
      if (task == 1) own_a = own_a_.examiner.examine(a);
      if (task == 2) own_b = own_b_.examiner.examine(b);
    });
    if (const std::pair patterns(a.pattern(), b.pattern());
        std::exchange(compared_patterns_, patterns) != patterns)
      compare_decisions(a, b, reported_choices_, findings);
    // A resumed run loads its weights where the other updates them.
    const bool loads = outcome_.resumption && outcome_.resumption->step_in_b == number;
    if (outcome_.settings.repeatable && !circumstances.incomplete && !loads &&
        record_alike(a_.header(), b_.header())) {
      // Other values lead to other sizes, so only an action that comes before them is a cause.
      auto action = first_differing_action(a, b);
      if (action && (differences.empty() || action->time <= differences.front().time))
        differences.insert(differences.begin(), std::move(*action));
    }
    if (circumstances.after_gap && circumstances.exact && !differences.empty()) {
      differences.resize(1);
      differences.front().finding = describe_bits_after_gap(differences.front().finding, number);
    }
    for (Clue& clue : differences) note_holes_before(number, clue.finding);

    for (Clue& clue : own_a) {
      if (is_error(clue)) outcome_.reference_errors.push_back(std::move(clue.finding));
    }
    // A reference that broke off or went wrong is no measure for what follows.
    if (!outcome_.reference_errors.empty()) differences.clear();
    outcome_.diverged = !differences.empty();
    outcome_.report.coverage.steps.push_back(number);
    for (Clue& clue : merge_clues(std::move(differences), std::move(own_b)))
      findings.push_back(std::move(clue.finding));
  }

  // `proven` needs every step before it.
  void note_holes_before(int64_t step, Finding& finding) const {
    if (!outcome_.agreement.exact && trimmed_.overlaps({0, step}))
      describe_earlier_cause("Steps before it were deleted", finding);
    if (left_out_steps_) describe_earlier_cause("--steps leaves out steps before it", finding);
    if (!outcome_.blunt_steps.empty())
      describe_earlier_cause(numbered("Step", outcome_.blunt_steps) + " could not be judged",
                             finding);
    if (outcome_.warning && outcome_.warning->place.step < step)
      describe_earlier_cause("There is a suspicion at " + describe(outcome_.warning->place),
                             finding);
  }

  StepResult judge_step(const StepView& a, const StepView& b, const StepView* noise,
                        const Circumstances& circumstances, Uncompared& uncompared) {
    const std::optional<Resumption>& resumption = outcome_.resumption;
    std::unique_ptr<StepView> carried;
    if (resumption && resumption->step_in_b == b.step.number && circumstances.hooked)
      carried = resume::with_carried_weights(resumption->of_a ? b : a);
    const Aligned aligned =
        aligner_.align(carried && !resumption->of_a ? *carried : a,
                       carried && resumption->of_a ? *carried : b, !circumstances.incomplete);
    const bool guessed = circumstances.hooked && !aligned.pairing.same_layout &&
                         (has_square_batch(a.assembly) || has_square_batch(b.assembly));
    const StepPair pair{
        *aligned.a,      *aligned.b,           aligner_.projected() ? nullptr : noise,
        aligned.pairing, circumstances.hooked, guessed};
    if (b.part() == 0) judge_.begin_step(circumstances);
    return compare_step(pair, options_.overrides, judge_, uncompared);
  }

  std::vector<Clue> compare_tensors(const StepView& a, const StepView& b, const StepView* noise,
                                    const Circumstances& circumstances) {
    StepResult result = judge_step(a, b, noise, circumstances, outcome_.uncompared);
    if (result.warning && b.part() == 0) outcome_.suspicious_steps.push_back(b.step.number);
    if (!outcome_.warning) outcome_.warning = result.warning;
    // A later part of a step adds only evaluation passes, of tensors that were counted.
    if (b.part() > 0) return std::move(result.divergences);
    // Flips that follow a wrong tensor are no noise.
    if (result.divergences.empty()) outcome_.flipped_tokens += result.flipped_tokens;
    if (a.step.finished() && b.step.finished())
      outcome_.early_end = find_early_end(a.step, b.step, !result.tensors.empty());
    if (result.tensors.empty()) return {};
    Agreement& agreement = outcome_.agreement;
    const StepAgreement& step = result.agreement;
    if (result.divergences.empty() &&
        std::max(step.detectable_error, step.detectable_backward_error) > most_hidden_error) {
      if (outcome_.blunt_steps.empty()) {
        outcome_.first_blunt = step;
        outcome_.first_blunt_noise = result.noise;
        agreement.blind_from_step = step.step;
      }
      outcome_.blunt_steps.push_back(step.step);
    }
    outcome_.noise |= result.noise;
    agreement.compared += std::ssize(result.tensors);
    agreement.steps.push_back(std::move(result.agreement));
    agreement.tensors = std::move(result.tensors);
    return std::move(result.divergences);
  }

  const Run a_;
  const Run b_;
  const DiffOptions& options_;
  const Scope& scope_ = options_.scope;
  std::optional<Run> noise_;
  resume::Track track_a_{a_, "A"};
  resume::Track track_b_{b_, "B"};
  std::unique_ptr<StepView> view_a_ = std::make_unique<StepView>(a_);
  std::unique_ptr<StepView> view_b_ = std::make_unique<StepView>(b_);
  std::optional<int64_t> loaded_step_;
  DiffOutcome outcome_ = align_steps();
  const int64_t shift_ = outcome_.shift();
  OwnChecks own_a_{a_, outcome_.scope_in_a, outcome_.reference_errors};
  OwnChecks own_b_{b_, scope_, outcome_.report.findings};
  Aligner aligner_{outcome_.settings.same_layout};
  Judge judge_{options_.observer};
  std::optional<std::pair<uint64_t, uint64_t>> compared_patterns_;
  std::set<ChangedChoice> reported_choices_;
  trace::StepSpans trimmed_ = trimmed_steps(b_);  // from either run
  bool left_out_steps_ = false;
  bool stopped_ = false;
};

// An attempt of B that has no counterpart in A can show only its own errors.
void add_uncompared(const Run& run, const Scope& scope, std::vector<Finding>& findings) {
  const Run settled = without_aborted_results(run).lean();
  for (Finding& finding : Examiner(settled, scope).examine_steps(scope.steps_of(settled))) {
    if (finding.severity != Severity::error) continue;
    finding.message.insert(0, fmt::format("In attempt {}: ", run.attempt()));
    findings.push_back(std::move(finding));
  }
  findings.push_back(lack_of_evidence(
      Unjudged{Unjudged::attempts, {run.attempt()}},
      fmt::format("B's attempt {} was not compared, since the runs have other numbers of attempts",
                  run.attempt()),
      "Choose one with --attempt."));
}

// The last report that is worst, with the coverage of all.
Report compare_in_turn(const std::vector<Run>& a, const std::vector<Run>& b,
                       const DiffOptions& options) {
  std::optional<Report> worst;
  Coverage coverage{.scope = options.scope.steps_text()};
  for (size_t i = 0; i < b.size() && !(worst && has_error(worst->findings)); ++i) {
    Report report = RunDiff(a[i], b[i], options).run();
    name_attempt(report, b[i].attempt(), b.size());
    add_coverage(coverage, report.coverage);
    if (!worst || worst->verdict == Verdict::ok || has_error(report.findings))
      worst = std::move(report);
  }
  worst->coverage = std::move(coverage);
  return std::move(*worst);
}

}  // namespace

Report diff(const trace::Reader& a, const trace::Reader& b, const DiffOptions& options) {
  const std::vector<Run> references = Run::attempts(a);
  const std::vector<Run> runs = options.scope.attempts_of(b);
  if (options.scope.names_attempt()) {
    const auto same = std::ranges::find(references, runs.front().attempt(), &Run::attempt);
    return RunDiff(same != references.end() ? *same : references.back(), runs.front(), options)
        .run();
  }
  // The window asks for one step's tensors, of the attempt that it shows.
  if (options.last_step) return RunDiff(references.back(), runs.back(), options).run();
  if (references.size() == runs.size()) return compare_in_turn(references, runs, options);

  std::vector<Finding> earlier;
  for (size_t i = 0; i + 1 < runs.size(); ++i) add_uncompared(runs[i], options.scope, earlier);
  Report report = RunDiff(references.back(), runs.back(), options).run();
  const bool fails = has_error(earlier);
  if (fails || (report.verdict == Verdict::ok && !earlier.empty())) {
    report.summary = fails
                         ? "An earlier attempt of B fails."
                         : "B's last attempt is equivalent to A, but its others were not compared.";
  }
  report.findings.insert(report.findings.begin(), earlier.begin(), earlier.end());
  decide_verdict(report,
                 fails || report.verdict == Verdict::failed ? Verdict::failed : Verdict::diverged);
  return report;
}

}  // namespace rankscope::analysis
