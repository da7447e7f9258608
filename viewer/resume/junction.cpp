#include "viewer/resume/junction.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "formats/base/selection.h"
#include "viewer/model/start_up.h"

namespace rankscope::resume {
namespace {

// The sketches of equal weights differ by rounding where layouts cut them differently.
constexpr double same_weights = 3e-7;
// Weights that were drawn independently are the square root of 2 apart.
constexpr double unrelated_weights = 1.2;
// The search divides what is left into this many parts.
constexpr size_t parts = 6;
// Of steps in a row that change no weight, as while a loss scaler finds its scale.
constexpr int64_t most_idle_steps = 32;

class Search {
 public:
  Search(Track& whole, Track& resumed)
      : whole_(whole), opening_(resumed.at(resumed.first_step())) {}

  std::optional<Junction> run() {
    const int64_t first = whole_.first_step();
    const double at_start = distance_at(first);
    if (!std::isfinite(at_start)) return std::nullopt;
    const bool are_initial = at_start <= same_weights;
    const auto is_near = [&](int64_t step) { return distance_at(step) < at_start / 4; };
    // With the first weights and a later count, only the weights were not loaded.
    if (const auto step = follow_update_number();
        step && (are_initial || is_near(*step) || has_same_batch(*step)))
      return Junction{*step, Junction::Evidence::update_number};
    if (are_initial && has_same_batch(first)) return std::nullopt;
    const int64_t step = are_initial ? first : find_nearest();
    return is_near(step) ? settle(step) : std::nullopt;
  }

 private:
  double distance_at(int64_t step) { return distance(opening_.before, whole_.weights_at(step)); }

  bool has_same_batch(int64_t step) {
    return opening_.batch && whole_.at(step).batch == opening_.batch;
  }

  // Skipped steps put a step's number ahead of its update's, so each look corrects the last.
  std::optional<int64_t> follow_update_number() {
    constexpr int most_looks = 8;
    int64_t step = whole_.first_step();
    for (int look = 0; look < most_looks && opening_.update_number; ++look) {
      const std::optional<int64_t> number = whole_.at(step).update_number;
      if (!number || *number > *opening_.update_number) break;
      if (number == opening_.update_number) return look > 0 ? std::optional(step) : std::nullopt;
      const int64_t ahead = *opening_.update_number - *number;
      const int64_t left = whole_.run().steps().back() - step;
      if (ahead - 1 > left || ahead > INT64_MAX - step) break;
      step += ahead;
      if (ahead > left) return step;
    }
    return std::nullopt;
  }

  // The steps whose weights the trace may show.
  [[nodiscard]] std::vector<int64_t> list_candidates() const {
    const NumberList recorded("the trace's steps", whole_.run().header().filters().steps());
    std::vector<int64_t> steps{whole_.first_step()};
    for (const int64_t step : whole_.run().steps()) {
      if (!recorded.contains(step) || step == INT64_MAX) continue;
      if (steps.back() < step) steps.push_back(step);
      steps.push_back(step + 1);
    }
    return steps;
  }

  // Training moves on in very many dimensions, so the distance grows on both sides of the junction.
  int64_t find_nearest() {
    const std::vector<int64_t> steps = list_candidates();
    std::set<size_t> probes;
    // Next to the start, which most runs with other weights are nearest to.
    for (size_t index = 1; index < steps.size(); index *= 4) probes.insert(index);
    for (size_t low = 0, high = steps.size() - 1;; probes.clear()) {
      for (size_t part = 0; part <= parts; ++part) probes.insert(low + (high - low) * part / parts);
      const auto best = std::ranges::min_element(
          probes, {}, [&](size_t index) { return distance_at(steps[index]); });
      const double least = distance_at(steps[*best]);
      if (high - low <= parts || *best == 0 || least <= same_weights || least > unrelated_weights)
        return steps[*best];
      low = best == probes.begin() ? *best : *std::prev(best);
      high = std::next(best) == probes.end() ? *best : *std::next(best);
    }
  }

  // The batch decides between steps with equal weights. A checkpoint that was rounded, or is of a
  // run that has drifted, must be much nearer to one step than to its neighbours.
  std::optional<Junction> settle(int64_t nearest) {
    const double least = distance_at(nearest);
    const auto ties = [&](int64_t step) {
      return std::abs(step - nearest) <= most_idle_steps && step < INT64_MAX &&
             distance_at(step) <= std::max(2 * least, same_weights);
    };
    int64_t first = nearest;
    while (ties(first - 1)) --first;
    int64_t end = first;
    for (; ties(end); ++end) {
      if (has_same_batch(end)) return Junction{end, Junction::Evidence::weights};
    }
    if (least > same_weights && end - first > 1) return std::nullopt;
    return Junction{least > 0 ? nearest : first, Junction::Evidence::weights};
  }

  Track& whole_;
  const Snapshot& opening_;
};

bool both_have_steps(const Track& a, const Track& b) {
  return !a.run().steps().empty() && !b.run().steps().empty();
}

}  // namespace

const char* Junction::basis() const {
  constexpr const char* names[] = {"the job's own step numbers", "the optimizer's count of updates",
                                   "the weights"};
  return names[static_cast<size_t>(evidence)];
}

std::optional<Junction> find_stated_junction(const Track& whole, const Track& resumed) {
  if (!both_have_steps(whole, resumed) ||
      analysis::stated_first_step(resumed.run()) <= whole.first_step())
    return std::nullopt;
  return Junction{resumed.first_step(), Junction::Evidence::step_number};
}

std::optional<Junction> find_junction(Track& whole, Track& resumed) {
  if (!both_have_steps(whole, resumed)) return std::nullopt;
  const std::optional<Junction> junction = Search(whole, resumed).run();
  return junction && junction->step > whole.first_step() ? junction : std::nullopt;
}

}  // namespace rankscope::resume
