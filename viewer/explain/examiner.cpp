#include "viewer/explain/examiner.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/base/parallel.h"
#include "formats/trace/conventions.h"
#include "viewer/explain/checks.h"
#include "viewer/explain/clues.h"
#include "viewer/explain/collectives.h"
#include "viewer/explain/device_faults.h"
#include "viewer/explain/ending.h"
#include "viewer/explain/movement.h"
#include "viewer/explain/replicas.h"
#include "viewer/explain/seams.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

void append(std::vector<Clue>& to, std::vector<Clue> clues) {
  std::ranges::move(clues, std::back_inserter(to));
}

// An overflow makes Inf. It turns to NaN within the same operation only where the inputs were
// large.
bool could_be_overflow(const Finding& finding) {
  if (finding.place.phase < Phase::backward) return false;
  const auto largest = find_fact(finding, "largest_input");
  return find_fact(finding, "inf_count") != Value(int64_t{0}) || !largest ||
         std::pow(std::get<double>(*largest), 2) > largest_of(trace::DTYPE_F16);
}

// Several detectors see one fault. They run from the most telling to the least, so at each site the
// first one speaks, at the earliest time that any of them saw.
void drop_echoes(std::vector<Clue>& clues) {
  std::vector<Clue> kept;
  for (Clue& clue : clues) {
    const auto same = std::ranges::find_if(kept, [&](const Clue& other) {
      return is_error(clue) && is_error(other) && clue.finding.kind != Kind::launch_config &&
             other.finding.place.site == clue.finding.place.site &&
             other.finding.place.phase == clue.finding.place.phase;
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

}  // namespace

std::vector<Clue> Examiner::examine(const StepView& view) {
  for (const auto& [key, tensor] : view.assembly.tensors())
    ++(tensor.pending ? pending_ : tensors_);
  if (view.step.number >= 0) add_metrics(view.step, "", series_);

  // What looks only at the structure of records finds nothing new where a healthy step repeats.
  const bool known = healthy_pattern_ == view.pattern();
  using Detector = std::function<std::vector<Clue>(const StepView&)>;
  const auto if_new = [&](Detector detector) { return known ? Detector() : std::move(detector); };
  constexpr size_t non_finite = 1;
  const std::array<Detector, 15> detectors = {
      if_new(find_failed_checks),
      [&](const StepView&) { return find_non_finite(view, trends_, known); },
      if_new(find_backend_problems),
      find_bad_boundaries,
      find_bad_masks,
      find_broken_seams,
      if_new(find_illegal_launches),
      if_new(find_failed_kernels),
      if_new(find_collective_mismatches),
      [&](const StepView&) { return reductions_.examine(view, known); },
      if_new(find_unreduced_sums),
      if_new(find_missing_movement),
      find_wrong_gradient_norm,
      find_recomputation_mismatches,
      find_replica_mismatches};
  std::array<std::vector<Clue>, detectors.size()> found;
  parallel_for(found.size(), [&](size_t i) {
    if (detectors[i]) found[i] = detectors[i](view);
    if (i == non_finite) trends_.add(view);
  });
  const bool finite = found[non_finite].empty();
  excuse_skipped_step(view, found[non_finite]);
  std::vector<Clue> clues;
  for (std::vector<Clue>& some : found) append(clues, std::move(some));
  append(clues, repeated_data_.examine(view));
  drop_echoes(clues);
  std::erase_if(clues, [&](const Clue& clue) {
    return !is_error(clue) && !said_.emplace(clue.finding.kind, clue.finding.severity).second;
  });
  std::ranges::stable_sort(
      clues, {}, [](const Clue& clue) { return std::pair(clue.finding.severity, clue.time); });
  const bool failed = !clues.empty() && is_error(clues.front());
  if (failed) add_consequences(view, clues);
  healthy_pattern_ = finite && !failed ? std::optional(view.pattern()) : std::nullopt;
  for (Clue& clue : clues) weigh_trimmed_past(run_, clue.finding);
  return clues;
}

// A loss scaler finds its scale by overflowing the gradients and skipping that step.
void Examiner::excuse_skipped_step(const StepView& view, std::vector<Clue>& clues) {
  if (view.step.number < 0) return;
  last_overflow_.reset();
  if (view.step.metric(trace::metric_names::skipped) != 1) return;
  skipped_.push_back(view.step.number);
  std::erase_if(clues, [&](const Clue& clue) {
    if (!is_error(clue) || !could_be_overflow(clue.finding)) return false;
    if (!last_overflow_) last_overflow_ = clue.finding;
    if (first_overflow_.empty()) first_overflow_ = describe(clue.finding.place);
    return true;
  });
}

void Examiner::add_consequences(const StepView& view, std::vector<Clue>& clues) const {
  Finding& root = clues.front().finding;
  // Once values are wrong or calls are paired wrongly, most other findings are only echoes of that.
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
  Ranks blamed;
  for (const Clue& clue : clues) {
    if (!is_error(clue)) continue;
    for (const int64_t rank : clue.finding.ranks) add_rank(blamed, rank);
  }
  for (const auto& [key, value] : root.evidence) {
    if (key != "candidate_ranks" && key != "ranks_with_other_bad_ids") continue;
    for (const int64_t rank : std::get<Ranks>(value)) add_rank(blamed, rank);
  }
  for (const int64_t rank : without(ending.stopped, blamed)) add_rank(root.victims, rank);
  // Mismatched sizes crash the communication library, on ranks that did nothing wrong.
  const bool own_crash = ending.failure && ending.failure->kind == Kind::crash &&
                         ending.failure->confidence == Confidence::proven;
  if (own_crash && root.kind != Kind::collective_mismatch) {
    clues.push_back({*ending.failure, std::numeric_limits<uint64_t>::max()});
  }
}

std::vector<Finding> Examiner::examine_steps(const std::vector<int64_t>& steps,
                                             const std::function<bool()>& go_on) {
  std::vector<Finding> findings;
  {
    StepView view(run_);
    for (size_t i = 0; i <= steps.size() && !has_error(findings); ++i) {
      if (go_on && !go_on()) return findings;
      view.move_to(i < steps.size() ? steps[i] : -1);
      for (Clue& clue : examine(view)) findings.push_back(std::move(clue.finding));
    }
  }
  if (!has_error(findings)) conclude(findings);
  sort_by_severity(findings);
  return findings;
}

void Examiner::conclude(std::vector<Finding>& findings) {
  Ending ending = examine_ending(run_);
  if (ending.failure && ending.failure->confidence == Confidence::unknown && last_overflow_) {
    last_overflow_->details.emplace_back(
        "The loss scaler skipped this step, and then the run gave up.");
    ending.failure = last_overflow_;
  }
  if (ending.failure) findings.push_back(std::move(*ending.failure));
  if (ending.doubt) doubts_.push_back(std::move(*ending.doubt));
  if (pending_ > 0) {
    doubts_.push_back(lack_of_evidence(
        fmt::format("The fingerprints of {} never arrived", counted(pending_, "tensor"))));
  }
  if (ending.interrupted) {
    findings.push_back({.kind = Kind::config,
                        .severity = Severity::note,
                        .message = "The run was interrupted, and stopped cleanly"});
  }
  if (skipped_.empty()) return;
  const bool all = skipped_.size() == run_.steps().size();
  findings.push_back(
      {.kind = Kind::non_finite,
       .severity = Severity::note,
       .message = fmt::format("The loss scaler skipped {} because gradients overflowed",
                              numbered("step", skipped_)),
       .details = {fmt::format("The first was in {}. That is how a dynamic scale is found.",
                               first_overflow_)},
       .evidence = {{"skipped_steps", skipped_}}});
  if (all && last_overflow_) {
    doubts_.push_back(*last_overflow_);
    doubts_.back().severity = Severity::warning;
    doubts_.back().message.insert(
        0, "No step was applied, so this may be more than a loss scale that is too high: ");
  }
}

void name_attempt(Report& report, const Run& run, size_t attempts) {
  report.attempt = run.attempt();
  if (attempts > 1)
    report.summary.insert(0, fmt::format("Attempt {} ({} recorded): ", run.attempt(), attempts));
}

std::optional<Finding> note_filters(const Run& run) {
  const trace::Filters& filters = run.header().filters();
  std::string limits = filters.steps().empty() ? "" : "steps " + filters.steps();
  if (!filters.sites().empty())
    limits += (limits.empty() ? "sites " : " and sites ") + filters.sites();
  std::set<std::string> left_out;
  for (const size_t index : run.processes()) {
    for (const trace::Omission& omission : run.process(index).header.omissions())
      left_out.insert(omission.what() +
                      (omission.why().empty() ? "" : " (" + omission.why() + ")"));
  }
  std::vector<std::string> lines;
  if (!limits.empty()) lines.push_back("Tensors were recorded only for " + limits);
  for (const std::string& what : left_out) lines.push_back("The trace leaves out: " + what);
  if (lines.empty()) return std::nullopt;
  Finding note{.kind = Kind::config, .severity = Severity::note, .message = lines.front()};
  for (size_t i = 1; i < lines.size(); ++i) note.details.push_back(lines[i] + ".");
  return note;
}

}  // namespace rankscope::analysis
