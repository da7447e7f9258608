#include "viewer/resume/restarts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/resume/seam.h"

namespace rankscope::resume {
namespace {

using namespace analysis;

std::optional<Junction> find_origin(Track& earlier, Track& resumed) {
  const std::optional<Junction> stated = find_stated_junction(earlier, resumed);
  if (!stated) return find_junction(earlier, resumed);
  return earlier.has(stated->step - 1) ? stated : std::nullopt;
}

// A program that ended well, and another that goes on at a rate of its own, are two stages.
bool is_next_stage(const Seam& seam) {
  const std::optional<double> rate = seam.actual(0).rate;
  const auto differs = [&](const Snapshot& other) {
    return rate && other.rate &&
           std::abs(*rate - *other.rate) > 0.25 * std::max(*rate, *other.rate);
  };
  return seam.junction.evidence == Junction::Evidence::weights &&
         std::ranges::all_of(seam.whole.run().members(), ended_well) &&
         differs(seam.expected(-1)) && differs(seam.whole.at(seam.whole.first_step()));
}

std::vector<Finding> examine_seam(const Seam& seam) {
  std::vector<Finding> findings = find_faults(seam);
  if (is_next_stage(seam)) {
    for (Finding& finding : findings) finding.severity = Severity::warning;
  }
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
