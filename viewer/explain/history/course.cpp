#include "viewer/explain/history/course.h"

#include <algorithm>
#include <cmath>

#include "viewer/explain/history/window.h"

namespace rankscope::analysis {
namespace {

constexpr size_t most_points = 512;
constexpr size_t fewest_points = 24;

}  // namespace

void Course::add(int64_t step, double loss, double rate) {
  if (points_.empty() && open_.empty()) first_ = loss;
  is_signed_ |= loss < 0;
  open_.push_back({step, loss, rate});
  if (open_.size() < stride_) return;
  Point point = open_.front();
  std::ranges::nth_element(open_, open_.begin() + std::ssize(open_) / 2, {}, &Point::loss);
  point.loss = open_[open_.size() / 2].loss;
  open_.clear();
  points_.push_back(point);
  if (points_.size() < most_points) return;
  for (size_t i = 0; i < most_points / 2; ++i) {
    const double mean = (points_[2 * i].loss + points_[2 * i + 1].loss) / 2;
    points_[i] = {points_[2 * i].step, mean, points_[2 * i].rate};
  }
  points_.resize(most_points / 2);
  stride_ *= 2;
}

size_t Course::span() const { return std::clamp<size_t>(points_.size() / 12, 5, 24); }

double Course::level_at(size_t first, size_t count) const {
  std::vector<double> losses;
  losses.reserve(count);
  for (size_t i = first; i < first + count; ++i) losses.push_back(points_[i].loss);
  return median_of(std::move(losses));
}

// A spike that has just passed is no relapse.
double Course::last_level() const {
  constexpr size_t few = 5;
  return std::min(level_at(points_.size() - span(), span()), level_at(points_.size() - few, few));
}

bool Course::has_learnt_nothing() const {
  return !is_signed_ && points_.size() >= fewest_points && last_level() > 0.9 * first_;
}

std::optional<Relapse> Course::find_relapse() const {
  if (is_signed_ || points_.size() < fewest_points) return std::nullopt;
  std::vector<double> levels;
  for (size_t i = 0; i + span() <= points_.size(); ++i) levels.push_back(level_at(i, span()));
  const auto lowest = static_cast<size_t>(std::ranges::min_element(levels) - levels.begin());
  Relapse relapse{.best = levels[lowest], .end = last_level()};
  const double rise = relapse.end - relapse.best;
  const double gain = first_ - relapse.best;
  Window around;
  for (size_t i = lowest; i < lowest + span(); ++i) around.add(points_[i].loss);
  // The lowest of many medians lies some standard errors below the true level.
  if (rise < 5 * around.noise() / std::sqrt(static_cast<double>(span()))) return std::nullopt;
  if (gain > 0.15 * first_) {
    if (rise < 0.25 * gain || rise < 0.1 * first_) return std::nullopt;
    relapse.is_grave = rise > 0.5 * gain;
  } else {
    // An adversary's or a critic's loss rises by design, and one from a copy begins at zero.
    if (relapse.end < std::max(4 * std::max(first_, relapse.best), 1.0)) return std::nullopt;
    relapse.is_grave = true;
  }
  const double bar = relapse.best + std::min(rise / 4, std::max(relapse.best, 0.1 * first_));
  size_t left = lowest;
  while (left + 1 < levels.size() && levels[left] <= bar) ++left;
  // A median turns when half of its span has.
  const size_t at = std::min(left + span() / 2, points_.size() - 1);
  relapse.since = points_[at].step;
  relapse.is_total = relapse.end > 0.9 * first_;
  for (size_t i = 0; i <= lowest; ++i)
    relapse.rate_then = std::max(relapse.rate_then, points_[i].rate);
  for (size_t i = at; i < points_.size(); ++i)
    relapse.rate_later = std::max(relapse.rate_later, points_[i].rate);
  return relapse;
}

}  // namespace rankscope::analysis
