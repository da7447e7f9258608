#include <numeric>
#include <vector>

#include "kernels/cpu/rows.h"

namespace rankscope::kernels::cpu {
namespace {

// Slots and choices are data, which a fault may have corrupted: one out of range counts as padding.

void sort_by_expert(const Tensor& choices, const Tensor& slots, const Tensor& sources,
                    const Tensor& counts) {
  const int64_t experts = counts.size();
  std::vector<int32_t> next_slot(experts);
  CpuDevice::of(counts).launch("sort_by_expert", 1, {}, [&](int64_t /*task*/, Scratch) {
    auto* count = data<int32_t>(counts);
    std::fill_n(count, experts, 0);
    std::fill_n(data<int32_t>(sources), sources.size(), -1);
    for (int64_t token = 0; token < choices.rows(); ++token) {
      for (int64_t j = 0; j < choices.columns(); ++j) {
        const int32_t expert = *data<int32_t>(choices, token, j);
        if (in_range(expert, experts)) ++count[expert];
      }
    }
    std::exclusive_scan(count, count + experts, next_slot.begin(), 0);
    for (int32_t token = 0; token < choices.rows(); ++token) {
      for (int64_t j = 0; j < choices.columns(); ++j) {
        const int32_t expert = *data<int32_t>(choices, token, j);
        const int32_t slot = in_range(expert, experts) ? next_slot[expert]++ : -1;
        *data<int32_t>(slots, token, j) = slot;
        if (slot >= 0) data<int32_t>(sources)[slot] = token;
      }
    }
  });
}

void permute(const Tensor& x, const Tensor& slots, const Tensor& permuted) {
  const FloatRows in(x), out(permuted);
  launch_spans("permute", x, 1, [&](RowSpan row_span, Scratch scratch) {
    const float* values = in.read(row_span, scratch[0]);
    for (const int32_t slot : std::span(data<int32_t>(slots, row_span.row), slots.columns())) {
      if (in_range(slot, permuted.rows()))
        out.write({slot, row_span.first, row_span.count}, values);
    }
  });
}

// y[t] = the sum over j of weight_of(t, j) * permuted[slots[t, j]]
template <class WeightOf>
void combine(std::string_view kernel, const Tensor& permuted, const Tensor& slots,
             const WeightOf& weight_of, const Tensor& y) {
  const Routines& simd = CpuDevice::of(y).simd();
  const FloatRows in(permuted), out(y);
  launch_spans(kernel, y, 2, [&](RowSpan row_span, Scratch scratch) {
    float* sum = out.destination(row_span, scratch[0]);
    bool started = false;
    for (int64_t j = 0; j < slots.columns(); ++j) {
      const int32_t slot = *data<int32_t>(slots, row_span.row, j);
      if (!in_range(slot, permuted.rows())) continue;
      const float* values = in.read({slot, row_span.first, row_span.count}, scratch[1]);
      (started ? simd.add_scaled : simd.scale)(values, weight_of(row_span.row, j), row_span.count,
                                               sum);
      started = true;
    }
    if (!started) return out.clear(row_span);
    out.write(row_span, sum);
  });
}

void permute_backward(const Tensor& grad_permuted, const Tensor& slots, const Tensor& grad_x) {
  combine("permute_backward", grad_permuted, slots, [](int64_t, int64_t) { return 1.0F; }, grad_x);
}

float chosen_weight(const Tensor& choices, const Tensor& weights, int64_t token, int64_t j) {
  const int32_t expert = *data<int32_t>(choices, token, j);
  return in_range(expert, weights.columns()) ? *data<float>(weights, token, expert) : 0;
}

void unpermute(const Tensor& permuted, const Tensor& slots, const Tensor& choices,
               const Tensor& weights, const Tensor& y) {
  const auto weight_of = [&](int64_t token, int64_t j) {
    return chosen_weight(choices, weights, token, j);
  };
  combine("unpermute", permuted, slots, weight_of, y);
}

void unpermute_backward(const Tensor& permuted, const Tensor& slots, const Tensor& choices,
                        const Tensor& weights, const Tensor& grad_y, const Tensor& grad_permuted,
                        const Tensor& grad_weights) {
  const Routines& simd = CpuDevice::of(grad_y).simd();
  const FloatRows in(permuted), grads(grad_y), out(grad_permuted);
  const int64_t n = grad_y.columns();
  launch_rows("unpermute_backward", grad_y, 2, [&](int64_t token, Scratch scratch) {
    const float* grad = grads.read({token, 0, n}, scratch[0]);
    auto* grad_weight = data<float>(grad_weights, token);
    std::fill_n(grad_weight, grad_weights.columns(), 0.0F);
    for (int64_t j = 0; j < slots.columns(); ++j) {
      const RowSpan row_span{*data<int32_t>(slots, token, j), 0, n};
      if (!in_range(row_span.row, permuted.rows())) continue;
      const int32_t expert = *data<int32_t>(choices, token, j);
      if (in_range(expert, weights.columns())) {
        grad_weight[expert] += simd.dot(grad, in.read(row_span, scratch[1]), n);
      }
      float* result = out.destination(row_span, scratch[1]);
      simd.scale(grad, chosen_weight(choices, weights, token, j), n, result);
      out.write(row_span, result);
    }
  });
}

}  // namespace

void add_permutation_kernels(KernelTable& table) {
  table.sort_by_expert = sort_by_expert;
  table.permute = permute;
  table.permute_backward = permute_backward;
  table.unpermute = unpermute;
  table.unpermute_backward = unpermute_backward;
}

}  // namespace rankscope::kernels::cpu
