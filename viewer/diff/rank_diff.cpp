#include <fmt/format.h>

#include <algorithm>

#include "formats/base/input_error.h"
#include "formats/trace/conventions.h"
#include "viewer/diff/describe/actions.h"
#include "viewer/diff/diff.h"
#include "viewer/explain/detectors.h"
#include "viewer/explain/examiner.h"
#include "viewer/explain/explain.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/trimming.h"

namespace rankscope::analysis {
namespace {

// Ranks on other stages or with other experts run other code, by design.
bool share(const Run& run, int64_t first, int64_t second, std::string_view dimension) {
  return find_value(run.header_of(first)->coordinates(), dimension) ==
         find_value(run.header_of(second)->coordinates(), dimension);
}

// The first tensor that both ranks should hold alike and do not.
std::optional<Clue> compare_replicas(const StepView& view, const Ranks& pair,
                                     Agreement& agreement) {
  std::optional<Clue> first;
  for (const WholeTensor* tensor : view.assembly.in_execution_order()) {
    for (const Shard& shard : tensor->shards) {
      std::vector<Event> copies = shard.copies;
      std::erase_if(copies, [&](const Event& copy) { return !has_rank(pair, copy.rank()); });
      if (ranks_of(copies).size() < 2 || !is_declared_replica(shard)) continue;
      if (tensor->pending) {
        ++agreement.unmatched;
        continue;
      }
      ++agreement.compared;
      if (first || copies.front().fingerprint().hash() == copies.back().fingerprint().hash())
        continue;
      first = describe_replica_mismatch(view, *tensor, {&shard});
    }
  }
  return first;
}

// Two ranks only show that they differ. The whole step may prove who is wrong, and why.
void add_earlier_cause(const StepView& view, std::vector<Clue>& clues) {
  std::vector<Clue> own = Examiner(view.run).examine(view);
  if (own.empty() || own.front().finding.severity != Severity::error) return;
  const Clue& first = clues.front();
  const bool explains = own.front().finding.kind != first.finding.kind;
  if (explains && !own.front().finding.ranks.empty() && own.front().time <= first.time)
    clues.insert(clues.begin(), std::move(own.front()));
}

bool went_wrong_on(const Report& report, const Ranks& pair) {
  if (report.verdict != Verdict::failed) return false;
  const Finding& cause = report.findings.front();
  return cause.ranks.empty() || std::ranges::any_of(pair, [&](int64_t rank) {
           return has_rank(cause.ranks, rank) || has_rank(cause.victims, rank);
         });
}

}  // namespace

Report diff_ranks(const trace::Reader& trace, int64_t first, int64_t second) {
  const Run run = Run::attempts(trace).back();
  for (const int64_t rank : {first, second}) {
    if (rank < 0 || rank >= run.world_size()) {
      throw InputError(fmt::format("{} has no rank {}: the run had {}", trace.folder().string(),
                                   rank, counted(run.world_size(), "rank")));
    }
  }
  if (first == second) throw InputError("--ranks needs two different ranks");
  const Ranks pair{std::min(first, second), std::max(first, second)};
  const std::string name_a = fmt::format("rank {}", first);
  const std::string name_b = fmt::format("rank {}", second);

  Report report;
  Agreement& agreement = report.agreement.emplace(Agreement{.exact = true});
  trace.verify();
  const std::vector<Finding> gaps = find_gaps(run);
  bool finished = run.header_of(first) != nullptr && run.header_of(second) != nullptr;
  const bool same_stage = finished && share(run, first, second, trace::dimensions::pp);
  int64_t actions_compared = 0;
  bool has_tensors = false;
  StepView view(run);
  for (size_t i = 0; i < run.steps().size() && finished && report.findings.empty(); ++i) {
    view.move_to(run.steps()[i]);
    const RankStep& a = *view.step.rank_step_of(first);
    const RankStep& b = *view.step.rank_step_of(second);
    finished = a.finished() && b.finished();
    has_tensors = has_tensors || !view.assembly.in_execution_order().empty();
    std::vector<Clue> clues;
    if (auto clue = compare_replicas(view, pair, agreement)) clues.push_back(std::move(*clue));
    if (same_stage && gaps.empty()) {
      ActionComparison actions = compare_actions(a, b, {.name_a = name_a, .name_b = name_b});
      actions_compared += actions.compared;
      if (actions.difference) {
        leave_open(*actions.difference, pair);
        clues.push_back({std::move(*actions.difference), view.causality.time_of(actions.at)});
      }
    }
    std::ranges::stable_sort(clues, {}, &Clue::time);
    if (!clues.empty()) add_earlier_cause(view, clues);
    for (Clue& clue : clues) report.findings.push_back(std::move(clue.finding));
  }

  const std::string both = fmt::format("Ranks {} and {}", first, second);
  if (!report.findings.empty()) {
    report.verdict = Verdict::diverged;
    report.summary = both + " diverge.";
  } else if (Report whole = explain(trace); went_wrong_on(whole, pair)) {
    // Shards differ by design, so one that holds a NaN is no difference between the ranks.
    report.verdict = Verdict::failed;
    report.summary = both + " agree in what they should share, but the run went wrong.";
    report.findings = std::move(whole.findings);
    return report;
  } else if (!gaps.empty() || !finished || agreement.unmatched > 0) {
    report.summary = both + " agree as far as the trace goes, but it is not complete.";
  } else if (agreement.compared + actions_compared == 0) {
    report.summary = both + " have nothing in common to compare.";
  } else if (!has_tensors) {
    report.summary = fmt::format("{} agree in {}, but no tensor was recorded.", both,
                                 counted(actions_compared, "action"));
  } else {
    report.verdict = Verdict::ok;
    report.summary = fmt::format("{} agree in {} and {}.", both,
                                 counted(agreement.compared, "replicated tensor"),
                                 counted(actions_compared, "action"));
  }
  report.findings.insert(report.findings.end(), gaps.begin(), gaps.end());
  if (auto note = note_trimming(run)) report.findings.push_back(std::move(*note));
  return report;
}

}  // namespace rankscope::analysis
