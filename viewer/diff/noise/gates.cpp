#include "viewer/diff/noise/gates.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "viewer/diff/noise/conditioning.h"
#include "viewer/diff/noise/makers.h"

namespace rankscope::analysis {
namespace {

// Tokens that the loss does not reach are all zero, with or without a gate, so they do not count.
double share_of_zeros(const WholeTensor& tensor) {
  double zeros = 0;
  double count = 0;
  for (const Shard& shard : tensor.shards) {
    const trace::Fingerprint& print = shard.first().fingerprint();
    const auto& rows = print.row_projections();
    const auto all = static_cast<double>(print.count());
    const double idle =
        rows.empty() ? 0 : all * static_cast<double>(std::ranges::count(rows, 0)) / rows.size();
    zeros += static_cast<double>(print.zero_count()) - idle;
    count += all - idle;
  }
  return count > 0 ? zeros / count : 0;
}

// An element goes into one lane of the sketch.
double error_without_largest(const Comparison& comparison, double elements) {
  std::vector<double> squares;
  for (const Part& part : comparison.parts) {
    for (const double lane : part.difference.lanes) squares.push_back(lane * lane);
  }
  if (elements >= static_cast<double>(squares.size())) return 0;
  const auto end = squares.end() - static_cast<ptrdiff_t>(elements);
  std::ranges::nth_element(squares, end);
  return std::sqrt(std::accumulate(squares.begin(), end, 0.0)) / comparison.norm;
}

}  // namespace

bool has_passed_gates(const WholeTensor& gradient, const Assembly& reference) {
  if (gradient.sample().role() != trace::TENSOR_ROLE_ACTIVATION_GRADIENT) return false;
  if (is_named(gradient, {"relu", "maxpool", "hardtanh", "threshold", "shrink"})) return true;
  if (hooked_maker(gradient) == nullptr || holds_softmax(gradient)) return false;
  constexpr double least_added_zeros = 0.1;
  const double zeros = share_of_zeros(gradient);
  return zeros > least_added_zeros &&
         std::ranges::any_of(gradient.inputs, [&](const TensorKey& key) {
           const WholeTensor& input = *reference.find(key);
           return input.sample().role() == trace::TENSOR_ROLE_ACTIVATION_GRADIENT &&
                  zeros > share_of_zeros(input) + least_added_zeros;
         });
}

double gate_allowance(const Comparison& comparison, double input_error, double usual_error) {
  constexpr double least_chance = 1e-3;
  // An input error of e flips about e of the gates. A maximum's flip changes two elements.
  double flips = 0;
  for (const Part& part : comparison.parts)
    flips += static_cast<double>(part.a.count) * input_error;
  if (comparison.norm == 0 || !(flips >= least_chance) ||
      error_without_largest(comparison, 4 * (flips + 1)) > usual_error) {
    return 0;
  }
  return 2 * (std::sqrt(input_error) + peak_of_all(*comparison.a) / comparison.norm);
}

}  // namespace rankscope::analysis
