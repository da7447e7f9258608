#include "viewer/findings/report.h"

#include <algorithm>
#include <iterator>

#include "formats/base/codes.h"

namespace rankscope::analysis {

constexpr char candidates_key[] = "candidate_ranks";

std::string_view name_of(Verdict verdict) {
  constexpr std::string_view names[] = {"ok", "failed", "diverged", "inconclusive"};
  return names[static_cast<size_t>(verdict)];
}

std::string_view name_of(Severity severity) {
  constexpr std::string_view names[] = {"error", "warning", "note"};
  return names[static_cast<size_t>(severity)];
}

std::string_view name_of(Confidence confidence) {
  constexpr std::string_view names[] = {"proven", "likely", "unknown"};
  return names[static_cast<size_t>(confidence)];
}

std::string_view name_of(Kind kind) {
  constexpr std::string_view names[] = {
      "non-finite",       "index-out-of-range",  "contract",     "launch-config", "no-backend",
      "backend-fallback", "collective-mismatch", "hang",         "crash",         "exception",
      "out-of-memory",    "replica-mismatch",    "spike",        "update",        "divergence",
      "config",           "straggler",           "damaged-trace"};
  static_assert(std::size(names) == static_cast<size_t>(Kind::damaged_trace) + 1);
  return names[static_cast<size_t>(kind)];
}

std::string_view name_of(Phase phase) {
  return phase == Phase::none ? "" : phase_name(static_cast<int>(phase));
}

std::string_view name_of(Unjudged::What what) {
  constexpr std::string_view names[] = {"records", "ranks", "attempts", "steps",
                                        "tensors", "files", "settings"};
  return names[what];
}

void decide_verdict(Report& report, Verdict on_error) {
  sort_by_severity(report.findings);
  const bool whole = std::ranges::none_of(
      report.findings, [](const Finding& finding) { return finding.unjudged.has_value(); });
  report.verdict = has_error(report.findings) ? on_error
                   : whole                    ? Verdict::ok
                                              : Verdict::inconclusive;
}

int exit_code(Verdict verdict) {
  return verdict == Verdict::ok ? 0 : verdict == Verdict::inconclusive ? 2 : 1;
}

Finding lack_of_evidence(std::string message, std::string advice) {
  return lack_of_evidence(Unjudged{}, std::move(message), std::move(advice));
}

Finding lack_of_evidence(Unjudged unjudged, std::string message, std::string advice) {
  return {.kind = Kind::damaged_trace,
          .severity = Severity::warning,
          .message = std::move(message),
          .advice = std::move(advice),
          .unjudged = std::move(unjudged)};
}

Finding lack_of_evidence(const Ranks& affected, std::string message, std::string advice) {
  Finding finding =
      lack_of_evidence(Unjudged{Unjudged::ranks, affected}, std::move(message), std::move(advice));
  finding.evidence = {{"affected_ranks", affected}};
  return finding;
}

Finding config_note(std::string message, std::string advice) {
  return {.kind = Kind::config,
          .severity = Severity::note,
          .message = std::move(message),
          .advice = std::move(advice)};
}

void add_candidates(Finding& finding, const Ranks& candidates) {
  add_ranks(finding.candidates, candidates);
  finding.evidence.emplace_back(candidates_key, candidates);
}

void leave_open(Finding& finding, const Ranks& candidates) {
  std::erase_if(finding.evidence, [](const auto& fact) { return fact.first == candidates_key; });
  finding.candidates.clear();
  add_candidates(finding, candidates);
  finding.ranks.clear();
  finding.confidence = std::max(finding.confidence, Confidence::likely);
}

bool has_error(const std::vector<Finding>& findings) {
  return std::ranges::find(findings, Severity::error, &Finding::severity) != findings.end();
}

void sort_by_severity(std::vector<Finding>& findings) {
  std::ranges::stable_sort(findings, {}, &Finding::severity);
}

void add_rank(Ranks& ranks, int64_t rank) {
  const auto at = std::ranges::lower_bound(ranks, rank);
  if (at == ranks.end() || *at != rank) ranks.insert(at, rank);
}

void add_ranks(Ranks& ranks, const Ranks& more) {
  for (const int64_t rank : more) add_rank(ranks, rank);
}

bool has_rank(const Ranks& ranks, int64_t rank) { return std::ranges::binary_search(ranks, rank); }

Ranks without(const Ranks& ranks, const Ranks& removed) {
  Ranks rest;
  std::ranges::set_difference(ranks, removed, std::back_inserter(rest));
  return rest;
}

}  // namespace rankscope::analysis
