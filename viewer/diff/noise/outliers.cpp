#include "viewer/diff/noise/outliers.h"

#include <cmath>
#include <utility>

#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/producers.h"

namespace rankscope::analysis {
namespace {

// In typical projections. A token that was replaced by another is off by about sqrt(2).
constexpr double least_error = 0.2;

// Where a few tokens carry the loss, their ordinary error is many typical tokens. This is
// max |p| / (4 rms(p)) over the reference's projections p, and at least 1: among tokens of one
// size, chance alone makes the largest about 4 times the typical.
double excess_of_largest(const Comparison& comparison) {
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
  return std::max(largest / std::sqrt(squares / tokens) / 4, 1.0);
}

}  // namespace

// The largest of `least_error`, 30 times the median token's error, and a share of the largest
// element. The rounding of one huge element can outweigh an ordinary token, but is below 0.25 of
// itself. In backward code that hooks cannot see, a gate may flip a whole element, so there it
// is 2.
double outlier_threshold(const Comparison& comparison, const std::map<int64_t, double>& errors) {
  std::vector<double> sizes;
  for (const auto& [key, error] : errors) sizes.push_back(error);
  const bool unseen_gates =
      comparison.a->key.phase == Phase::backward && hooked_producer(*comparison.a) != nullptr;
  const double typical = comparison.norm / std::sqrt(static_cast<double>(sizes.size()));
  return std::max({least_error, 30 * upper_median(std::move(sizes)),
                   (unseen_gates ? 2 : 0.25) * peak_of_all(*comparison.a) / typical});
}

std::optional<OutlierToken> find_outlier_token(const Comparison& comparison, double& worst_so_far) {
  const uint64_t columns = whole_columns(comparison.b->placement());
  if (columns < fewest_token_columns) return std::nullopt;
  // No token is off by more than error * sqrt(tokens). Below a tenth of `least_error` it cannot
  // matter, even as `worst_so_far`, which spares fp32 the search.
  double elements = 0;
  for (const Part& part : comparison.parts) elements += static_cast<double>(part.a.count);
  if (comparison.error * std::sqrt(elements / static_cast<double>(columns)) < least_error / 10)
    return std::nullopt;

  const std::map<int64_t, double> errors = token_errors(comparison.parts);
  if (errors.empty()) return std::nullopt;
  const auto [key, error] =
      *std::ranges::max_element(errors, {}, [](const auto& entry) { return entry.second; });
  const double before = std::exchange(worst_so_far, std::max(worst_so_far, error));
  const double least = outlier_threshold(comparison, errors);
  if (error <= least || !is_sudden(error, least, before * excess_of_largest(comparison)))
    return std::nullopt;
  return OutlierToken{key, error, before};
}

}  // namespace rankscope::analysis
