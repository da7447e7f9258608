#include "viewer/diff/noise/spots.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/makers.h"
#include "viewer/model/keys.h"

namespace rankscope::analysis {
namespace {

// A row of other values differs by about 1.4 typical projections. To count as one, a token must be
// off by this much of that unit, and by this many times the median token.
constexpr double least_error = 0.2;
constexpr double medians = 30;
// The rounding of one huge value can outweigh a whole ordinary token, but not this much of itself.
constexpr double share_of_peak = 0.25;
// In code that hooks cannot see, a gate may have added or taken a whole element of a gradient.
constexpr double share_of_gated_peak = 2;
// How many times the worst token of all earlier tensors.
constexpr double sudden_rise = 10;
constexpr uint64_t fewest_columns = 16;

// How many times the reference's largest token exceeds the largest of tokens that are all alike.
double excess_of_largest(const Comparison& comparison) {
  constexpr double largest_by_chance = 4;
  double largest = 0;
  double squares = 0;
  double tokens = 0;
  for (const Part& part : comparison.parts) {
    for (const auto& [key, projection] : token_projections(part.a)) {
      largest = std::max(largest, std::abs(projection));
      squares += projection * projection;
      ++tokens;
    }
  }
  return std::max(largest / std::sqrt(squares / tokens) / largest_by_chance, 1.0);
}

}  // namespace

double outstanding_error(const Comparison& comparison, const std::map<int64_t, double>& errors) {
  std::vector<double> sizes;
  for (const auto& [key, error] : errors) sizes.push_back(error);
  const auto middle = sizes.begin() + std::ssize(sizes) / 2;
  std::ranges::nth_element(sizes, middle);
  const bool unseen_gates =
      comparison.a->key.phase == Phase::backward && hooked_maker(*comparison.a) != nullptr;
  const double share = unseen_gates ? share_of_gated_peak : share_of_peak;
  const double typical = comparison.norm / std::sqrt(static_cast<double>(sizes.size()));
  return std::max({least_error, medians * *middle, share * peak_of_all(*comparison.a) / typical});
}

std::optional<Finding> Spots::see(const Comparison& comparison, const Place& place) {
  const trace::Placement& placement = comparison.b->sample().placement();
  if (whole_columns(placement) < fewest_columns) return std::nullopt;
  // No token can hold more than the whole error, which spares fp32 the search.
  double elements = 0;
  for (const Part& part : comparison.parts) elements += static_cast<double>(part.a.count);
  const double tokens = elements / static_cast<double>(whole_columns(placement));
  if (comparison.error * std::sqrt(tokens) < least_error / sudden_rise) return std::nullopt;

  const std::map<int64_t, double> errors = token_errors(comparison);
  if (errors.empty()) return std::nullopt;
  const auto [key, error] =
      *std::ranges::max_element(errors, {}, [](const auto& entry) { return entry.second; });
  const double before = std::exchange(worst_, std::max(worst_, error));
  if (error <= outstanding_error(comparison, errors)) return std::nullopt;
  // Where a few tokens carry the loss, their ordinary error is many typical tokens.
  if (error <= sudden_rise * before * excess_of_largest(comparison)) return std::nullopt;
  const Token token = Token::from_key(key);
  return Finding{
      .place = place,
      .message =
          fmt::format("In {} of {}, sample {}, position {} is off by {:.2g} times the size of a "
                      "typical token. That is hard to explain by rounding",
                      place.tensor, place.site, token.sample, token.position, error),
      .details = {"The tensor as a whole is within the noise. Single tokens are recorded for only "
                  "some tensors, so the cause may lie a few operations earlier."},
      .evidence = {{"error", error},
                   {"earlier_error", before},
                   {"sample", token.sample},
                   {"position", token.position}},
      .advice = "To settle it, compare both layouts in fp32."};
}

}  // namespace rankscope::analysis
