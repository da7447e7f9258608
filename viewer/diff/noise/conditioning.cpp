#include "viewer/diff/noise/conditioning.h"

#include <algorithm>
#include <cmath>

#include "formats/trace/conventions.h"
#include "formats/trace/values.h"
#include "viewer/diff/noise/makers.h"
#include "viewer/model/events.h"

namespace rankscope::analysis {
namespace {

// The ordinary allowance already covers this much magnification.
constexpr double ordinary = 3;
// Scores far beyond this saturate the softmax, which then magnifies no further.
constexpr double largest_score = 100;
// A router's weight gradient holds the backward pass of its softmax, out of the trace's sight.
constexpr double hidden_cancellation = 8;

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
  return scores == nullptr ? 0 : std::min(peak_of_all(*scores), largest_score);
}

// A rectifier drops most of a trained layer's output, which is negative, but passes on the error of
// the rest as it is.
double shrinking_by_rectifier(const WholeTensor& tensor, const Assembly& assembly) {
  if (tensor.sample().role() != trace::TENSOR_ROLE_ACTIVATION ||
      !is_named(tensor, {"relu", "gelu", "silu", "swish", "mish"}))
    return 1;
  const WholeTensor* x = largest_input(tensor, trace::TENSOR_ROLE_ACTIVATION, assembly);
  const double size = root_mean_square(tensor);
  return x != nullptr && size > 0 ? root_mean_square(*x) / size : 1;
}

// Backward passes subtract nearly equal terms. That shrinks the result but not its error, which
// keeps the size that the incoming gradient would have after the forward pass's gain.
double uncancelled_size(const WholeTensor& gradient, const Assembly& assembly) {
  const Record* maker = hooked_maker(gradient);
  const std::string& site = maker != nullptr ? maker->site() : gradient.key.site;
  const uint32_t call = maker != nullptr ? maker->call() : gradient.key.call;
  // Hooks also list the gradients around a module, in case a residual connection adds them.
  const TensorKey own{Phase::backward, site, trace::tensor_names::grad_output, call};
  const WholeTensor* incoming =
      maker != nullptr && gradient.inputs.contains(own)
          ? assembly.find(own)
          : largest_input(gradient, trace::TENSOR_ROLE_ACTIVATION_GRADIENT, assembly);
  const auto forward =
      assembly.tensors().lower_bound({Phase::forward, site, trace::tensor_names::output, call});
  if (incoming == nullptr || forward == assembly.tensors().end() ||
      forward->first.phase != Phase::forward || forward->first.site != site ||
      forward->first.name != trace::tensor_names::output) {
    return 0;
  }
  const WholeTensor& y = forward->second;
  const WholeTensor* x = largest_input(y, trace::TENSOR_ROLE_ACTIVATION, assembly);
  if (x == nullptr || root_mean_square(*x) == 0) return 0;
  const auto width = [](const WholeTensor& tensor) {
    return static_cast<double>(whole_columns(tensor.sample().placement()));
  };
  const double input = root_mean_square(*x);
  double forward_gain = root_mean_square(y) / input * std::min(1.0, width(y) / width(*x));
  // What passes through attention's scores is multiplied by the values, and then by the keys or
  // queries.
  if (gradient.key.name == trace::tensor_names::grad_query ||
      gradient.key.name == trace::tensor_names::grad_key) {
    if (holds_softmax(gradient)) forward_gain = std::min(forward_gain, input * input);
  }
  return root_mean_square(*incoming) * forward_gain;
}

// A weight's gradient is a sum over tokens, which can cancel to nothing, as that of a key's bias
// does. PyTorch's CPU kernels for norms and embeddings also add it up in the tensor's own dtype.
double summing_over_tokens(const Comparison& comparison, const Assembly& assembly) {
  const WholeTensor& gradient = *comparison.a;
  const WholeTensor* incoming =
      assembly.find({Phase::backward, gradient.key.site, trace::tensor_names::grad_output});
  const Event& piece = gradient.shards.front().first();
  const Record* operation = gradient.shards.front().operation;
  if (incoming == nullptr || operation == nullptr || !has_inferred_inputs(*operation)) return 1;
  double tokens = 0;
  for (const Shard& shard : incoming->shards)
    tokens +=
        static_cast<double>(shard.first().fingerprint().count()) / static_cast<double>(shard.terms);
  tokens /= static_cast<double>(whole_columns(incoming->sample().placement()));

  const bool is_vector = whole_rows(gradient.sample().placement()) == 1;
  const WholeTensor* x = largest_input(gradient, trace::TENSOR_ROLE_ACTIVATION, assembly);
  const bool looks_up = !is_vector && (x == nullptr || trace::is_integer(x->sample().dtype()));
  const bool coarse = (is_vector || looks_up) &&
                      piece.tensor().device().kind() == trace::DEVICE_KIND_CPU &&
                      epsilon_of(incoming->sample().dtype()) > epsilon_of(trace::DTYPE_F32);
  const double size = root_mean_square(comparison.norm > 0 ? gradient : *comparison.b);
  const double uncancelled = looks_up ? 0
                                      : root_mean_square(*incoming) * std::sqrt(tokens) *
                                            (is_vector ? 1 : root_mean_square(*x));
  return std::max(size > 0 ? uncancelled / size : 1, 1.0) * (coarse ? 1 + std::sqrt(tokens) : 1);
}

}  // namespace

double peak_of_all(const WholeTensor& tensor) {
  double peak = 0;
  for (const Shard& shard : tensor.shards) {
    const Event& piece = shard.first();
    peak = std::max(peak, peak_of(piece.fingerprint()) / scale_of(piece.tensor()));
  }
  return peak;
}

uint64_t reduction_length_of(const WholeTensor& tensor) {
  uint64_t longest = 0;
  for (const Shard& shard : tensor.shards) {
    if (shard.operation != nullptr)
      longest = std::max<uint64_t>(longest, shard.operation->scope_begin().reduction_length());
  }
  return longest;
}

double largest_possible_score(const WholeTensor& choices, const Assembly& assembly) {
  auto score = static_cast<double>(reduction_length_of(choices));
  for (const auto role : {trace::TENSOR_ROLE_ACTIVATION, trace::TENSOR_ROLE_PARAMETER}) {
    const WholeTensor* input = largest_input(choices, role, assembly);
    score *= input == nullptr ? 0 : root_mean_square(*input);
  }
  return score;
}

double conditioning_of(const Comparison& comparison, const Assembly& reference) {
  const WholeTensor& tensor = *comparison.a;
  double magnification = holds_softmax(tensor) ? score_size(tensor, reference)
                                               : shrinking_by_rectifier(tensor, reference);
  if (tensor.sample().role() == trace::TENSOR_ROLE_ACTIVATION_GRADIENT) {
    // The error is relative to the reference, unless that is exactly zero.
    const double size = root_mean_square(comparison.norm > 0 ? tensor : *comparison.b);
    if (size > 0)
      magnification = std::max(magnification, uncancelled_size(tensor, reference) / size);
  }
  if (tensor.sample().role() == trace::TENSOR_ROLE_PARAMETER_GRADIENT)
    magnification = std::max(magnification, summing_over_tokens(comparison, reference));
  return std::max(magnification / ordinary, 1.0);
}

}  // namespace rankscope::analysis
