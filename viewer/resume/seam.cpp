#include "viewer/resume/seam.h"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"

namespace rankscope::resume {
namespace {

using namespace analysis;

const Snapshot& snapshot_after(Track& track, int64_t step, int64_t later) {
  return track.at(later > INT64_MAX - step ? -1 : step + later);
}

// A checkpoint in 16 bits is nearer than this.
constexpr double most_rounding = 0.02;

// The job's own numbers, or its count of updates, say where it resumes, but not that it has loaded
// anything.
std::optional<Finding> find_other_weights(const Seam& seam) {
  const auto distance_at = [&](int64_t step) {
    return distance(seam.actual(0).before, seam.whole.weights_at(step));
  };
  const double apart = distance_at(seam.junction.step);
  const bool are_initial = apart > 1e-5 && distance_at(seam.whole.first_step()) < apart / 100;
  if (!std::isfinite(apart) || (apart <= most_rounding && !are_initial)) return std::nullopt;
  Finding finding =
      seam.fault(Kind::update, {.step = seam.resumed.first_step()}, "lost-weights",
                 are_initial ? "without having loaded its weights" : "with other weights");
  finding.confidence = Confidence::likely;
  finding.details = {
      fmt::format("A quarter of the weights or more differ by {:.3g}%.", 100 * apart)};
  finding.advice = "Check which checkpoint is loaded, and that its keys match the model's.";
  return finding;
}

}  // namespace

const Snapshot& Seam::expected(int64_t later) const {
  return snapshot_after(whole, junction.step, later);
}

const Snapshot& Seam::actual(int64_t later) const {
  return snapshot_after(resumed, resumed.first_step(), later);
}

Finding Seam::fault(Kind kind, Place place, std::string cause, const std::string& predicate) const {
  Finding finding{.kind = kind,
                  .place = std::move(place),
                  .message = fmt::format("{} resumes at step {} of {} {}", resumed.name(),
                                         junction.step, whole.name(), predicate),
                  .evidence = {{"cause", std::move(cause)}, {"resumes_at", junction.step}}};
  finding.message[0] = absl::ascii_toupper(finding.message[0]);
  return finding;
}

std::vector<Finding> find_faults(const Seam& seam) {
  std::vector<Finding> faults;
  for (const auto find :
       {find_reset_schedule, find_lost_state, find_replayed_data, find_other_weights}) {
    if (auto fault = find(seam)) insert_cause(std::move(*fault), faults);
  }
  return faults;
}

std::optional<Finding> find_lost_random_state(const Seam& seam) {
  const auto dropout =
      find_value(seam.resumed.run().header().layout(), trace::layout_keys::dropout);
  if (!dropout) return std::nullopt;
  const std::map<int64_t, double>& expected = seam.expected(0).random_states;
  Ranks ranks;
  for (const auto& [rank, state] : seam.actual(0).random_states) {
    if (expected.contains(rank) && expected.at(rank) != state) add_rank(ranks, rank);
  }
  if (ranks.empty()) return std::nullopt;
  Finding finding = seam.fault(
      Kind::divergence,
      {.step = seam.resumed.first_step(), .phase = Phase::forward, .site = text_of(*dropout)},
      "lost-random-state", "with another random state, so dropout draws other masks");
  finding.confidence = Confidence::likely;
  finding.details = {
      fmt::format("The generators differ on {} as the step begins.", name_ranks(ranks))};
  finding.ranks = std::move(ranks);
  finding.advice =
      "Save each rank's random state with the checkpoint, and restore it last. To compare the "
      "rest, record both runs with --no-dropout.";
  return finding;
}

void insert_cause(Finding fault, std::vector<Finding>& findings) {
  const auto time_of = [](const Place& place) {
    return std::pair(place.step.value_or(INT64_MAX), place.phase);
  };
  const auto later = std::ranges::find_if(findings, [&](const Finding& other) {
    // A crash or an exception ends its step, whether or not it has a phase.
    const bool ends_step = other.place.phase == Phase::none && other.place.tensor.empty() &&
                           other.place.step == fault.place.step;
    return other.severity != Severity::error || ends_step ||
           time_of(other.place) >= time_of(fault.place);
  });
  findings.insert(fault.severity == Severity::error ? later : findings.end(), std::move(fault));
}

}  // namespace rankscope::resume
