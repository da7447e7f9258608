// Finds a schedule or a data loader that starts over after a resume.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "viewer/resume/seam.h"

namespace rankscope::resume {
namespace {

using namespace analysis;
using Pasts = std::vector<Track::Past>;

// An optimizer's state holds the rate, so a new scheduler may show only from the second step on.
constexpr int64_t steps_of_schedule = 4;

bool same_rate(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(a); }

std::string name_step(const Track::Past& past) {
  return fmt::format("step {} of {}", past.position.step, past.track->name());
}

// From `later` on, the resumed run has the rates with which training began.
bool starts_over(const Seam& seam, const Pasts& past, int64_t later) {
  if (later >= std::ssize(past)) return false;
  for (int64_t i = later; i < std::min(steps_of_schedule, std::ssize(past)); ++i) {
    const std::optional<double> rate = seam.actual(i).rate;
    const std::optional<double> first = past[i].position.rate;
    if (rate && (!first || !same_rate(*first, *rate))) return false;
  }
  return true;
}

// Without the step itself: the trend leads to this rate, or the schedule is one of cycles.
bool may_continue(const Pasts& past, int64_t later, double rate) {
  const std::optional<double> last = past.back().position.rate;
  if (!last || same_rate(*last, rate)) return true;
  const double slope = past.size() < 2 ? 0 : *last - past.end()[-2].position.rate.value_or(*last);
  const double trend = slope * static_cast<double>(later + 1);
  if (std::abs(rate - *last - trend) <= std::abs(trend)) return true;
  const auto has_rate = [&](const Track::Past& one) {
    return one.position.rate && same_rate(rate, *one.position.rate);
  };
  const auto left = std::find_if_not(past.begin() + later, past.end(), has_rate);
  return std::any_of(left, past.end(), has_rate);
}

// The latest step with the resumed run's first batch, unless its second does not follow too.
std::optional<size_t> find_source(const Seam& seam, const Pasts& past) {
  const std::optional<uint64_t> second = seam.actual(1).batch;
  for (size_t i = past.size(); i-- > 0;) {
    if (past[i].position.batch != seam.actual(0).batch) continue;
    const auto next = i + 1 < past.size() ? past[i + 1].position.batch : seam.expected(0).batch;
    if (!second || !next || next == second) return i;
  }
  return std::nullopt;
}

bool repeats_after(const Pasts& past, size_t period) {
  for (size_t i = period; i < past.size(); ++i) {
    if (past[i].position.batch && past[i].position.batch == past[i - period].position.batch)
      return true;
  }
  return false;
}

}  // namespace

std::optional<Finding> find_reset_schedule(const Seam& seam) {
  Pasts past;
  for (int64_t later = 0; later < steps_of_schedule; ++later) {
    const Snapshot& now = seam.actual(later);
    const std::optional<double> due = seam.expected(later).rate;
    if (!now.rate || (due && same_rate(*due, *now.rate))) continue;
    if (past.empty()) past = seam.whole.past(seam.junction.step);
    const bool reset = starts_over(seam, past, later);
    if (!due && (!reset || may_continue(past, later, *now.rate))) continue;
    Finding finding =
        seam.fault(Kind::update, {.step = now.step, .phase = Phase::optimizer, .site = "optimizer"},
                   reset ? "reset-schedule" : "changed-schedule",
                   reset ? "with its learning rate schedule reset" : "with another learning rate");
    finding.details = {fmt::format(
        "The learning rate is {:.4g}{}, where {} {:.4g}.", *now.rate,
        reset ? ", as in " + name_step(past[later]) : "",
        due ? fmt::format("step {} had", seam.expected(later).step) : "the last step had",
        due ? *due : *past.back().position.rate)};
    finding.evidence.emplace_back("lr", *now.rate);
    finding.advice = "Save the scheduler's state with the checkpoint, and load it.";
    // People lower the rate on purpose when they go back to a checkpoint.
    if (!reset) finding.severity = Severity::warning;
    if (!due) finding.confidence = Confidence::likely;
    return finding;
  }
  return std::nullopt;
}

std::optional<Finding> find_replayed_data(const Seam& seam) {
  const Snapshot& opening = seam.actual(0);
  const std::optional<uint64_t> due = seam.expected(0).batch;
  if (!opening.batch || opening.batch == due) return std::nullopt;
  const Pasts past = seam.whole.past(seam.junction.step);
  const std::optional<size_t> source = find_source(seam, past);
  if (!source) return std::nullopt;
  Finding finding =
      seam.fault(Kind::contract, opening.batch_place, "replayed-data",
                 "and replays data: its first batch is that of " + name_step(past[*source]));
  finding.evidence.emplace_back("batch_of_step", past[*source].position.step);
  finding.advice =
      "Save the data loader's position with the checkpoint, or skip the batches that were used.";
  if (due) return finding;
  // An epoch may have ended just there, and then the batch comes back as regularly.
  const size_t period = past.size() - *source;
  const std::optional<uint64_t> again = seam.actual(static_cast<int64_t>(period)).batch;
  if (repeats_after(past, period) || again == opening.batch) return std::nullopt;
  if (again) return finding;
  finding.confidence = Confidence::likely;
  finding.details = {
      "That is right only if an epoch ended at the checkpoint, and is not shuffled."};
  return finding;
}

}  // namespace rankscope::resume
