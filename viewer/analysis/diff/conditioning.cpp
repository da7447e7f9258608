#include "viewer/analysis/diff/conditioning.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>

namespace rankscope::analysis {
namespace {

// The ordinary allowance already covers this much magnification.
constexpr double ordinary = 3;
// Scores far beyond this saturate the softmax, which then magnifies no further.
constexpr double largest_score = 100;
// A router's weight gradient holds the backward pass of its softmax, out of the trace's sight.
constexpr double hidden_cancellation = 8;

bool holds_softmax(const WholeTensor& tensor) {
  const Event& piece = tensor.shards.front().first();
  const Record* operation = piece.timeline->operation_of(*piece.record);
  std::string name = tensor.key.site.substr(tensor.key.site.rfind('.') + 1);
  if (operation != nullptr) name += " " + operation->scope_begin().name();
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ranges::any_of(
      std::array{"attention", "softmax", "entropy", "route"},
      [&](const char* mark) { return name.find(mark) != std::string::npos; });
}

// For terms of a sum, that of the sum if they do not cancel.
double root_mean_square(const WholeTensor& tensor) {
  double squares = 0;
  double count = 0;
  for (const Shard& shard : tensor.shards) {
    const Event& piece = shard.first();
    squares += piece.fingerprint().sum_of_squares() / std::pow(scale_of(piece.tensor()), 2);
    count += static_cast<double>(piece.fingerprint().count()) / static_cast<double>(shard.terms);
  }
  return count > 0 ? std::sqrt(squares / count) : 0;
}

const WholeTensor* largest_input(const WholeTensor& tensor, trace::TensorRole role,
                                 const Assembly& assembly) {
  const WholeTensor* largest = nullptr;
  for (const TensorKey& key : tensor.inputs) {
    const WholeTensor* input = assembly.find(key);
    if (input->sample().role() == role &&
        (largest == nullptr || root_mean_square(*input) > root_mean_square(*largest))) {
      largest = input;
    }
  }
  return largest;
}

// A softmax turns the absolute error of its scores into a relative one, so large scores magnify.
double score_size(const WholeTensor& tensor, const Assembly& assembly) {
  if (tensor.sample().role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT)
    return ordinary * hidden_cancellation;
  const WholeTensor* scores = largest_input(tensor, trace::TENSOR_ROLE_ACTIVATION, assembly);
  double peak = 0;
  for (size_t i = 0; scores != nullptr && i < scores->shards.size(); ++i) {
    peak = std::max(peak, peak_of(scores->shards[i].first().fingerprint()));
  }
  return std::min(peak, largest_score);
}

// Backward passes subtract nearly equal terms. That shrinks the result but not its error, which
// keeps the size that the incoming gradient would have after the forward pass's gain.
double uncancelled_size(const WholeTensor& gradient, const Assembly& assembly) {
  const WholeTensor* incoming =
      largest_input(gradient, trace::TENSOR_ROLE_ACTIVATION_GRADIENT, assembly);
  const auto forward = assembly.tensors().lower_bound(
      {Phase::forward, gradient.key.site, "output", gradient.key.call});
  if (incoming == nullptr || forward == assembly.tensors().end() ||
      forward->first.phase != Phase::forward || forward->first.site != gradient.key.site ||
      forward->first.name != "output") {
    return 0;
  }
  const WholeTensor& y = forward->second;
  const WholeTensor* x = largest_input(y, trace::TENSOR_ROLE_ACTIVATION, assembly);
  if (x == nullptr || root_mean_square(*x) == 0) return 0;
  const auto width = [](const WholeTensor& tensor) {
    return static_cast<double>(whole_columns(tensor.sample().placement()));
  };
  return root_mean_square(*incoming) * root_mean_square(y) / root_mean_square(*x) *
         std::min(1.0, width(y) / width(*x));
}

}  // namespace

double largest_possible_score(const WholeTensor& choices, const Assembly& assembly) {
  auto score = static_cast<double>(choices.reduction_length);
  for (const auto role : {trace::TENSOR_ROLE_ACTIVATION, trace::TENSOR_ROLE_PARAMETER}) {
    const WholeTensor* input = largest_input(choices, role, assembly);
    score *= input == nullptr ? 0 : root_mean_square(*input);
  }
  return score;
}

double conditioning_of(const Comparison& comparison, const Assembly& reference) {
  const WholeTensor& tensor = *comparison.a;
  double magnification = holds_softmax(tensor) ? score_size(tensor, reference) : 1;
  if (tensor.sample().role() == trace::TENSOR_ROLE_ACTIVATION_GRADIENT) {
    // The error is relative to the reference, unless that is exactly zero.
    const double size = root_mean_square(comparison.norm > 0 ? tensor : *comparison.b);
    if (size > 0)
      magnification = std::max(magnification, uncancelled_size(tensor, reference) / size);
  }
  return std::max(magnification / ordinary, 1.0);
}

}  // namespace rankscope::analysis
