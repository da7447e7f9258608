#include "viewer/explain/examiner.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/base/parallel.h"
#include "formats/trace/origin.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

using Finder = std::vector<Clue> (*)(const StepView&);

// It reads only the structure of records, so it finds nothing new where a healthy step repeats.
Detector of_structure(Finder find) {
  return [find](const StepView& view, bool repeats) {
    return repeats ? std::vector<Clue>() : find(view);
  };
}

Detector of_values(Finder find) {
  return [find](const StepView& view, bool /*repeats*/) { return find(view); };
}

// In order of priority: where several see a fault at one site, the first describes it.
std::vector<Detector> make_detectors() {
  return {
      of_structure(find_failed_checks),
      non_finite_detector(),
      of_structure(find_backend_problems),
      of_values(find_bad_boundaries),
      of_values(find_bad_masks),
      of_values(find_broken_shard_edges),
      of_structure(find_illegal_launches),
      of_structure(find_failed_kernels),
      of_structure(find_collective_mismatches),
      reduction_detector(),
      of_structure(find_unreduced_sums),
      of_structure(find_missing_movement),
      of_values(find_wrong_gradient_norm),
      of_values(find_recomputation_mismatches),
      of_values(find_replica_mismatches),
      repeated_data_detector(),
  };
}

// Keeps the first error at each site and phase, with the earliest time of any error there.
void merge_errors(std::vector<Clue>& clues) {
  std::vector<Clue> kept;
  for (Clue& clue : clues) {
    const auto same = std::ranges::find_if(kept, [&](const Clue& other) {
      return are_errors_at_one_site(clue, other) && clue.finding.kind != Kind::launch_config;
    });
    if (same == kept.end()) {
      kept.push_back(std::move(clue));
    } else if (same->finding.kind == Kind::non_finite &&
               clue.finding.kind == Kind::collective_mismatch && clue.time <= same->time) {
      // Calls that are paired wrongly deliver garbage, to ranks that did nothing wrong.
      *same = std::move(clue);
    } else {
      same->time = std::min(same->time, clue.time);
    }
  }
  clues = std::move(kept);
}

// A wrong value or call may have come from whatever the trace lacks. The other kinds are facts of
// one rank, as is a check that the program made itself, and NaN is weighed where it is traced.
void weigh_missing_records(const StepView& view, bool follows_tensors, Finding& finding) {
  if (finding.kind != Kind::replica_mismatch && finding.kind != Kind::collective_mismatch &&
      finding.kind != Kind::contract)
    return;
  const auto is_rule = [](const auto& fact) { return fact.first == "rule"; };
  if (std::ranges::any_of(finding.evidence, is_rule)) return;
  const trace::Filters& filters = view.run.header().filters();
  // Replicas that have once come apart stay apart.
  const bool began_unseen =
      finding.kind == Kind::replica_mismatch &&
      (!filters.sites().empty() || (!filters.steps().empty() && !follows_tensors));
  if (view.run.is_whole() && !began_unseen) return;
  finding.confidence = std::max(finding.confidence, Confidence::likely);
  if (began_unseen)
    finding.details.emplace_back("It may have begun earlier, where no tensor was recorded.");
}

// The first step that the run's end may have cut short; -1 if a process began none.
int64_t step_of_ending(const Run& run, const Ending& ending) {
  int64_t step = ending.failure ? ending.failure->place.step.value_or(INT64_MAX) : INT64_MAX;
  for (const trace::Process& process : run.members()) step = std::min(step, last_step_of(process));
  return step;
}

}  // namespace

Examiner::Examiner(const Run& run, Scope scope)
    : run_(run), scope_(std::move(scope)), detectors_(make_detectors()) {}

std::vector<Clue> Examiner::examine(const StepView& view) {
  const int64_t pending_before = pending_;
  const bool first_part = view.part() == 0;
  const bool follows_tensors = last_step_with_tensors_ >= view.step.number - 1;
  if (!view.assembly.tensors().empty()) last_step_with_tensors_ = view.step.number;
  for (const auto& [key, tensor] : view.assembly.tensors()) {
    if (first_part || tensor.pending) ++(tensor.pending ? pending_ : tensors_);
  }
  if (pending_ > pending_before) add_rank(pending_steps_, view.step.number);
  if (view.step.number >= 0 && first_part) {
    add_rank(steps_, view.step.number);
    add_metrics(view.step, "", series_);
    for (const auto& observer : observers_) observer(view);
  }

  const bool repeats = healthy_pattern_ == view.pattern();
  std::vector<std::vector<Clue>> found(detectors_.size());
  std::vector<Clue> audited;
  parallel_for(found.size() + 1, [&](size_t i) {
    if (i > 0) found[i - 1] = detectors_[i - 1](view, repeats);
    if (i == 0 && first_part && view.step.number >= 0) audited = loop_.audit(view);
  });
  std::vector<Clue> clues;
  for (std::vector<Clue>& some : found) std::ranges::move(some, std::back_inserter(clues));
  const bool finite = std::ranges::none_of(
      clues, [](const Clue& clue) { return clue.finding.kind == Kind::non_finite; });
  loss_scaler_.excuse_overflows(view, clues);
  // Beside a NaN, only a buffer that differs can be a cause.
  std::erase_if(audited, [&](const Clue& clue) {
    return !finite && clue.finding.kind != Kind::replica_mismatch;
  });
  // A setting that differs says more than the update that differs by it.
  clues.insert(clues.begin(), audited.begin(), audited.end());
  if (first_part) {
    transfers_.add_step(view, repeats);
    dropped_passes_.add_step(view, repeats);
  }
  merge_errors(clues);
  std::erase_if(clues, [&](const Clue& clue) {
    return !is_error(clue) && !reported_.emplace(clue.finding.kind, clue.finding.severity).second;
  });
  std::ranges::stable_sort(
      clues, {}, [](const Clue& clue) { return std::pair(clue.finding.severity, clue.time); });
  const bool failed = !clues.empty() && is_error(clues.front());
  if (failed) {
    dropped_passes_.explain_failure(clues.front().finding);
    add_consequences(view, clues);
  } else if (follows_history_ && first_part && view.step.number >= 0) {
    loop_.remember(view);
  }
  healthy_pattern_ = finite && !failed ? std::optional(view.pattern()) : std::nullopt;
  for (Clue& clue : clues) {
    weigh_missing_records(view, follows_tensors, clue.finding);
    weigh_trimmed_steps(run_, clue.finding);
    weigh_steps_outside(clue.finding);
  }
  return clues;
}

std::vector<Clue> Examiner::examine(StepView& view, int64_t step) {
  view.move_to(step);
  std::vector<Clue> clues = examine(view);
  while (std::ranges::none_of(clues, is_error) && view.next_part())
    std::ranges::move(examine(view), std::back_inserter(clues));
  return clues;
}

void Examiner::weigh_steps_outside(Finding& finding) const {
  if (finding.severity != Severity::error || !finding.place.step) return;
  const bool skipped = std::ranges::any_of(run_.steps(), [&](int64_t step) {
    return step < *finding.place.step && !scope_.steps().contains(step);
  });
  if (!skipped) return;
  finding.confidence = std::max(finding.confidence, Confidence::likely);
  finding.details.emplace_back("The cause may lie in the earlier steps that --steps leaves out.");
}

void Examiner::add_consequences(const StepView& view, std::vector<Clue>& clues) const {
  Finding& root = clues.front().finding;
  // Once values are wrong or calls are paired wrongly, most other findings only follow from that.
  std::erase_if(clues, [&, kind = root.kind](const Clue& clue) {
    const Kind other = clue.finding.kind;
    return &clue != &clues.front() && is_error(clue) &&
           (other == Kind::replica_mismatch || other == Kind::collective_mismatch ||
            (other == Kind::non_finite && kind != Kind::non_finite));
  });
  for (const Clue& clue : clues) {
    if (clue.finding.kind != Kind::launch_config || root.kind != Kind::contract) continue;
    root.details.push_back(fmt::format("Then, at {} on {}: {}.", clue.finding.place.site,
                                       name_ranks(clue.finding.ranks), clue.finding.message));
  }
  if (view.step.finished()) return;
  const Ending ending = examine_ending(run_);
  Ranks suspects = root.candidates;
  for (const Clue& clue : clues) {
    if (is_error(clue)) add_ranks(suspects, clue.finding.ranks);
  }
  add_ranks(root.victims, without(ending.stopped, suspects));
  // Mismatched sizes crash the communication library, on ranks that did nothing wrong.
  const bool own_crash = ending.failure && ending.failure->kind == Kind::crash &&
                         ending.failure->confidence == Confidence::proven;
  if (own_crash && root.kind != Kind::collective_mismatch)
    clues.push_back({*ending.failure, UINT64_MAX});
}

std::vector<Finding> Examiner::examine_steps(const std::vector<int64_t>& steps,
                                             const std::function<bool()>& go_on) {
  std::vector<Finding> findings;
  // A bundle's numbers are rounded to powers of two.
  follows_history_ =
      steps_.empty() && trace::library_text(run_.header(), trace::bundle_key).empty();
  {
    StepView view(run_);
    // What lies outside all steps comes before the first or after the last.
    const bool outside = run_.steps().empty() || scope_.steps().contains(run_.steps().front()) ||
                         scope_.steps().contains(run_.steps().back());
    for (size_t i = 0; i < steps.size() + (outside ? 1 : 0) && !has_error(findings); ++i) {
      if (go_on && !go_on()) return findings;
      for (Clue& clue : examine(view, i < steps.size() ? steps[i] : -1))
        findings.push_back(std::move(clue.finding));
    }
  }
  if (!has_error(findings)) conclude(findings);
  if (follows_history_) loop_.conclude(run_, findings);
  sort_by_severity(findings);
  return findings;
}

void Examiner::conclude(std::vector<Finding>& findings) {
  Ending ending = examine_ending(run_);
  loss_scaler_.explain_failure(ending);
  transfers_.explain_failure(ending);
  if (ending.failure) dropped_passes_.explain_failure(*ending.failure);
  const int64_t last = step_of_ending(run_, ending);
  const bool inside = scope_.steps().overlaps(last, INT64_MAX);
  if (ending.failure && inside) {
    weigh_steps_outside(findings.emplace_back(std::move(*ending.failure)));
  } else if (ending.failure) {
    findings.push_back(
        config_note(fmt::format("The run failed in step {} or later, outside --steps", last),
                    "Leave out --steps to see why."));
    findings.back().severity = Severity::warning;
  }
  if (ending.gap && inside) {
    Finding& gap = gaps_.emplace_back(std::move(*ending.gap));
    const auto first = std::ranges::lower_bound(run_.steps(), last);
    if (last >= 0) gap.unjudged = {Unjudged::steps, {first, run_.steps().end()}};
  }
  if (pending_ > 0) {
    gaps_.push_back(lack_of_evidence(
        pending_steps_.front() < 0 ? Unjudged{Unjudged::tensors}
                                   : Unjudged{Unjudged::steps, pending_steps_},
        fmt::format("The fingerprints of {} never arrived", counted(pending_, "tensor"))));
  }
  if (ending.interrupted)
    findings.push_back(config_note("The run was interrupted, and stopped cleanly"));
  loss_scaler_.report(run_, findings, gaps_);
}

}  // namespace rankscope::analysis
