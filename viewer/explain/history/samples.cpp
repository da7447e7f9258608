#include "viewer/explain/history/samples.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "formats/trace/conventions.h"
#include "viewer/model/sketch.h"

namespace rankscope::analysis {
namespace {

// `of_piece(piece)` gives what a row's projection adds to its sample's mean. Zeros do not count.
template <typename Measure>
std::vector<SampleValue> by_sample(const WholeTensor& tensor, const Measure& of_piece) {
  std::map<int64_t, std::pair<SampleValue, double>> sums;
  for (const Shard& shard : tensor.shards) {
    const Event& piece = shard.first();
    const auto& projections = piece.fingerprint().row_projections();
    if (!has_tokens(piece.placement()) || projections.empty()) continue;
    const std::vector<int64_t> keys = row_keys(piece.placement());
    const auto term = of_piece(piece);
    auto at = sums.end();
    for (int row = 0; row < std::min<int64_t>(std::ssize(keys), projections.size()); ++row) {
      if (keys[row] < 0 || projections[row] == 0 || !std::isfinite(projections[row])) continue;
      const int64_t sample = Token::from_key(keys[row]).sample;
      if (at == sums.end() || at->first != sample) {
        at = sums.try_emplace(sample, SampleValue{.sample = sample, .piece = piece}, 0).first;
        add_ranks(at->second.first.ranks, ranks_of(shard.copies));
      }
      at->second.first.value += term(projections[row]);
      ++at->second.second;
    }
  }
  std::vector<SampleValue> values;
  values.reserve(sums.size());
  for (auto& [sample, sum] : sums) values.emplace_back(std::move(sum.first)).value /= sum.second;
  std::ranges::stable_sort(values, std::greater(), &SampleValue::value);
  return values;
}

}  // namespace

double mean_of(std::span<const SampleValue> values) {
  double sum = 0;
  for (const SampleValue& one : values) sum += one.value;
  return values.empty() ? 0 : sum / static_cast<double>(values.size());
}

int64_t row_of(const SampleValue& value) {
  const std::vector<int64_t> samples = footprint_of(value.piece.placement()).samples;
  return std::ranges::lower_bound(samples, value.sample) - samples.begin();
}

std::vector<SampleValue> sample_losses(const StepView& view) {
  for (const char* name : {trace::tensor_names::sample_losses, trace::tensor_names::token_losses}) {
    const WholeTensor* losses = view.assembly.find({Phase::forward, "loss", name});
    if (losses == nullptr) continue;
    // With one column, the projections are the values times one constant.
    return by_sample(*losses, [](const Event& piece) {
      const auto& projections = piece.fingerprint().row_projections();
      const double total = std::accumulate(projections.begin(), projections.end(), 0.0);
      const double factor = total == 0 ? 0 : piece.fingerprint().sum() / total;
      return [factor](double projection) { return factor * projection; };
    });
  }
  return {};
}

std::vector<SampleValue> sample_gradients(const StepView& view) {
  // A sample may have one projection in a tensor, which can be near zero by chance.
  constexpr int tensors = 4;
  std::map<int64_t, SampleValue> squares;
  int used = 0;
  for (const WholeTensor* tensor : view.assembly.in_execution_order()) {
    if (used == tensors) break;
    if (role_of(*tensor) != trace::TENSOR_ROLE_ACTIVATION_GRADIENT) continue;
    const std::vector<SampleValue> sizes = sample_sizes(*tensor);
    if (sizes.empty()) continue;
    ++used;
    for (const SampleValue& size : sizes) {
      const auto at =
          squares.try_emplace(size.sample, size.sample, 0, size.ranks, size.piece).first;
      at->second.value += std::pow(size.value / sizes[sizes.size() / 2].value, 2);
    }
  }
  std::vector<SampleValue> values;
  values.reserve(squares.size());
  for (auto& [sample, sum] : squares) {
    sum.value = std::sqrt(sum.value / used);
    values.push_back(std::move(sum));
  }
  std::ranges::stable_sort(values, std::greater(), &SampleValue::value);
  return values;
}

std::vector<SampleValue> sample_sizes(const WholeTensor& tensor) {
  std::vector<SampleValue> sizes = by_sample(tensor, [](const Event& piece) {
    return [scale = scale_of(piece.tensor())](double projection) {
      return std::pow(projection / scale, 2);
    };
  });
  for (SampleValue& size : sizes) size.value = std::sqrt(size.value);
  return sizes;
}

}  // namespace rankscope::analysis
