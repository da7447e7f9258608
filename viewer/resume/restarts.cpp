#include "viewer/resume/restarts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/resume/seam.h"

namespace rankscope::resume {
namespace {

using namespace analysis;

// A checkpoint in 16 bits is nearer than this.
constexpr double most_rounding = 0.02;

std::optional<Junction> find_origin(Track& earlier, Track& resumed) {
  const std::optional<Junction> stated = find_stated_junction(earlier, resumed);
  if (!stated) return find_junction(earlier, resumed);
  return earlier.has(stated->step - 1) ? stated : std::nullopt;
}

// The job's own numbers say where it resumes, but not that it has loaded anything.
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

std::vector<Finding> examine_seam(const Seam& seam) {
  std::vector<Finding> findings = find_faults(seam);
  if (auto other = find_other_weights(seam)) insert_cause(std::move(*other), findings);
  Finding& note = findings.emplace_back(config_note(
      fmt::format("Attempt {} resumes at step {} of {}, going by {}", seam.resumed.run().attempt(),
                  seam.junction.step, seam.whole.name(), seam.junction.basis())));
  note.evidence = {{"resumes_at", seam.junction.step}};
  return findings;
}

}  // namespace

Restarts::Restarts(const std::vector<Run>& attempts) {
  if (attempts.size() < 2) return;
  for (const Run& run : attempts)
    tracks_.emplace_back(run, fmt::format("attempt {}", run.attempt()));
}

void Restarts::observe(const StepView& view) {
  for (Track& track : tracks_) {
    if (track.run().attempt() == view.run.attempt() && &track != &tracks_.back())
      track.keep_position(view);
  }
}

std::vector<Finding> Restarts::examine(uint32_t attempt) {
  std::vector<Finding> findings;
  // An attempt's past leads through all before it.
  while (examined_ < tracks_.size() && tracks_[examined_].run().attempt() <= attempt)
    findings = examine_next();
  return findings;
}

// The attempt before may have died before its first checkpoint.
std::vector<Finding> Restarts::examine_next() {
  Track& resumed = tracks_[examined_];
  std::vector<Finding> findings;
  for (size_t i = examined_++; i-- > 0 && findings.empty();) {
    Track& earlier = tracks_[i];
    if (const std::optional<Junction> junction = find_origin(earlier, resumed)) {
      resumed.continue_from(earlier, junction->step);
      findings = examine_seam({earlier, resumed, *junction});
    }
    earlier.forget();
  }
  resumed.forget();
  return findings;
}

}  // namespace rankscope::resume
