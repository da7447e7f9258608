#include <cmath>
#include <limits>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

void softmax(const Routines& simd, const float* logits, int64_t n, float* p) {
  const float sum = simd.scaled_exp(logits, simd.max(logits, n), 1, n, p);
  simd.scale(p, 1 / sum, n, p);
}

// Ranks NaN first, as torch.topk does, so that it reaches the weights.
bool beats(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// By insertion, since after the first few experts nearly all lose to the kth best at once.
void choose_top(const float* logits, int64_t experts, std::span<int32_t> chosen) {
  const int64_t k = std::ssize(chosen);
  for (int32_t expert = 0; expert < experts; ++expert) {
    int64_t place = std::min<int64_t>(expert, k);
    for (; place > 0 && beats(logits[expert], logits[chosen[place - 1]]); --place) {
      if (place < k) chosen[place] = chosen[place - 1];
    }
    if (place < k) chosen[place] = expert;
  }
  std::ranges::sort(chosen);
}

bool take_forced(const int32_t* forced, int64_t experts, std::span<int32_t> chosen) {
  std::copy_n(forced, chosen.size(), chosen.begin());
  std::ranges::sort(chosen);
  return chosen.front() >= 0 && chosen.back() < experts &&
         std::ranges::adjacent_find(chosen) == chosen.end();
}

float margin_of(const float* logits, int64_t experts, std::span<const int32_t> chosen) {
  if (std::ssize(chosen) == experts) return 0;
  float lowest_chosen = std::numeric_limits<float>::infinity();
  float highest_refused = -lowest_chosen;
  auto next = chosen.begin();
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (std::isnan(logits[expert])) return logits[expert];
    if (next != chosen.end() && *next == expert) {
      lowest_chosen = std::min(lowest_chosen, logits[expert]);
      ++next;
    } else {
      highest_refused = std::max(highest_refused, logits[expert]);
    }
  }
  return lowest_chosen - highest_refused;
}

// p[j] = the softmax over the chosen logits alone.
void softmax_of_chosen(const Routines& simd, const float* logits, std::span<const int32_t> chosen,
                       float* p) {
  for (size_t j = 0; j < chosen.size(); ++j) p[j] = logits[chosen[j]];
  softmax(simd, p, std::ssize(chosen), p);
}

// A router's rows cost far more than their few columns suggest.
RowBands token_bands(const Tensor& logits) { return {logits.rows(), 8 * logits.columns() + 128}; }

void route(const Tensor& logits, RouterOrder order, const Tensor& real_tokens,
           const Tensor& forced_choices, const Routing& routing) {
  CpuDevice& device = CpuDevice::of(logits);
  const Routines& simd = device.simd();
  const FloatRows in(logits);
  const int64_t experts = logits.columns();
  const bool softmax_first = order == RouterOrder::softmax_then_top_k;
  const bool with_statistics = routing.statistics.defined();
  const RowBands bands = token_bands(logits);
  const Tensor partial_sums = device.zeros(DType::f32, bands.tasks(), 2 * experts);

  device.launch("route", bands.tasks(), {3, experts}, [&](int64_t task, Scratch scratch) {
    auto* counts = data<float>(partial_sums, task);
    float* probability_sums = counts + experts;
    float* p = scratch[1];
    float* p_chosen = scratch[2];
    for (int64_t token = bands.first(task); token < bands.end(task); ++token) {
      const std::span chosen(data<int32_t>(routing.choices, token), routing.choices.columns());
      auto* weights = data<float>(routing.weights, token);
      float& margin = data<float>(routing.margins)[token];
      std::fill_n(weights, experts, 0.0F);
      if (real_tokens.defined() && data<int32_t>(real_tokens)[token] == 0) {
        std::ranges::fill(chosen, -1);
        margin = 0;
        continue;
      }
      const float* row = in.read({token, 0, experts}, scratch[0]);
      if (!forced_choices.defined() ||
          !take_forced(data<int32_t>(forced_choices, token), experts, chosen)) {
        choose_top(row, experts, chosen);
      }
      margin = margin_of(row, experts, chosen);
      if (softmax_first || with_statistics) softmax(simd, row, experts, p);
      if (!softmax_first) softmax_of_chosen(simd, row, chosen, p_chosen);
      for (size_t j = 0; j < chosen.size(); ++j) {
        weights[chosen[j]] = softmax_first ? p[chosen[j]] : p_chosen[j];
        ++counts[chosen[j]];
      }
      if (with_statistics) simd.add(probability_sums, p, experts, probability_sums);
    }
  });
  if (with_statistics) column_sums(partial_sums, routing.statistics, Write::overwrite);
}

void auxiliary_loss(const Tensor& statistics, const AuxiliaryLoss& auxiliary, const Tensor& loss) {
  CpuDevice& device = CpuDevice::of(loss);
  const int64_t experts = auxiliary.counts.size();
  device.launch("auxiliary_loss", 1, {}, [&](int64_t /*task*/, Scratch /*scratch*/) {
    *data<float>(loss) =
        auxiliary.factor * device.simd().dot(data<float>(auxiliary.counts),
                                             data<float>(statistics) + experts, experts);
  });
}

void route_backward(const Tensor& logits, RouterOrder order, const Tensor& choices,
                    const Tensor& grad_weights, const AuxiliaryLoss& auxiliary,
                    const Tensor& grad_logits) {
  CpuDevice& device = CpuDevice::of(logits);
  const Routines& simd = device.simd();
  const FloatRows in(logits), out(grad_logits);
  const int64_t experts = logits.columns();
  const bool softmax_first = order == RouterOrder::softmax_then_top_k;
  const RowBands bands = token_bands(logits);

  device.launch("route_backward", bands.tasks(), {3, experts}, [&](int64_t task, Scratch scratch) {
    float* p = scratch[1];
    float* grad = scratch[2];
    for (int64_t token = bands.first(task); token < bands.end(task); ++token) {
      const RowSpan row_span{token, 0, experts};
      const std::span chosen(data<const int32_t>(choices, token), choices.columns());
      if (std::ranges::any_of(chosen, [&](int32_t e) { return e < 0 || e >= experts; })) {
        out.clear(row_span);
        continue;
      }
      const float* row = in.read(row_span, scratch[0]);
      const float* grad_weight = data<float>(grad_weights, token);
      std::fill_n(grad, experts, 0.0F);

      // Through the softmax over all experts.
      if (softmax_first || auxiliary.counts.defined()) {
        if (auxiliary.counts.defined()) {
          simd.scale(data<float>(auxiliary.counts), auxiliary.factor, experts, grad);
        }
        if (softmax_first) {
          for (const int32_t expert : chosen) grad[expert] += grad_weight[expert];
        }
        softmax(simd, row, experts, p);
        simd.softmax_backward(p, grad, simd.dot(p, grad, experts), experts, grad);
      }
      // Through the softmax over the chosen ones.
      if (!softmax_first) {
        softmax_of_chosen(simd, row, chosen, p);
        float mean = 0;
        for (size_t j = 0; j < chosen.size(); ++j) mean += p[j] * grad_weight[chosen[j]];
        for (size_t j = 0; j < chosen.size(); ++j) {
          grad[chosen[j]] += p[j] * (grad_weight[chosen[j]] - mean);
        }
      }
      out.write(row_span, grad);
    }
  });
}

}  // namespace

void add_router_kernels(KernelTable& table) {
  table.route = route;
  table.auxiliary_loss = auxiliary_loss;
  table.route_backward = route_backward;
}

}  // namespace rankscope::kernels::cpu
