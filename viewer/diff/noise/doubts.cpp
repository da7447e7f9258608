#include "viewer/diff/noise/doubts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace rankscope::analysis {
namespace {

// Flips leave a site's gradients, taken together, within twice the error of its inputs.
constexpr double flip_gain = 2.5;
constexpr double least_doubted_error = 0.1;

}  // namespace

void Doubts::add(Finding doubt) {
  if (first_) return;
  doubt.kind = Kind::divergence;
  doubt.severity = Severity::warning;
  doubt.confidence = Confidence::unknown;
  first_ = std::move(doubt);
}

void Doubts::beyond(const char* excuse, Place place, double error, double input_error,
                    const char* advice) {
  std::string message = fmt::format(
      "The runs differ by {:.1e} in {} of {}, from inputs that differ by {:.1e}. That is hard to "
      "explain by {}",
      error, place.tensor, place.site, input_error, excuse);
  add({.place = std::move(place),
       .message = std::move(message),
       .evidence = {{"error", error}, {"input_error", input_error}},
       .advice = hooked_ ? "To settle it, compare both layouts in fp32." : advice});
}

void Doubts::beyond_drift(Place place, double error, double input_error) {
  beyond("drift", std::move(place), error, input_error,
         "Calibrate with --noise, or train B with --weights-like A.");
}

void Doubts::beyond_flips(Place place, double error, double input_error) {
  beyond("the routers' flips", std::move(place), error, input_error,
         "To settle it, train B with --route-like A.");
}

void Doubts::note_excused(const std::string& site, const Comparison& gradient, double input_error) {
  Excused& sums = excused_[site];
  sums.differences += std::pow(gradient.error * gradient.norm, 2);
  sums.squares += std::pow(gradient.norm, 2);
  sums.input_error = std::max(sums.input_error, input_error);
}

void Doubts::weigh_excused() {
  for (const auto& [site, sums] : excused_) {
    if (sums.squares == 0) continue;
    const double error = std::sqrt(sums.differences / sums.squares);
    if (error > std::max(least_doubted_error, flip_gain * sums.input_error)) {
      beyond_flips(place_of({Phase::backward, site, "the weights' gradients"}, step_), error,
                   sums.input_error);
    }
  }
}

}  // namespace rankscope::analysis
