#include "runtime/selftest/cases.h"

#include <cmath>
#include <numeric>

#include "kernels/fingerprint/keys.h"
#include "kernels/ops/kernel_table.h"
#include "kernels/ops/linear.h"

namespace rankscope::selftest {

using namespace kernels;

// Makes a case's tensors, and counts their bytes.
class TensorFactory {
 public:
  TensorFactory(Device& device, DType dtype, const Sizes& sizes)
      : device_(device), dtype_(dtype), sizes_(sizes) {}

  Tensor in(int64_t rows, int64_t columns, DType dtype) {
    return counted(random_tensor(device_, dtype, rows, columns, ++seed_));
  }
  Tensor in(int64_t rows, int64_t columns) { return in(rows, columns, dtype_); }
  Tensor out(int64_t rows, int64_t columns, DType dtype) {
    return results_.emplace_back(counted(device_.zeros(dtype, rows, columns)));
  }
  Tensor out(int64_t rows, int64_t columns) { return out(rows, columns, dtype_); }
  Tensor hidden_in() { return in(sizes_.tokens, sizes_.hidden); }
  Tensor hidden_out() { return out(sizes_.tokens, sizes_.hidden); }

  Tensor ids(int64_t count, int64_t end) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = static_cast<int32_t>(keys::mix32(++seed_) % end);
    return from_ints(device_, values);
  }

  Workload call(std::function<void()> run, double flops = 0) {
    return {std::move(run), results_, bytes_, flops};
  }

  [[nodiscard]] Device& device() const { return device_; }

 private:
  Tensor counted(Tensor tensor) {
    bytes_ += static_cast<double>(tensor.bytes());
    return tensor;
  }

  Device& device_;
  DType dtype_;
  const Sizes& sizes_;
  uint32_t seed_ = 0;
  double bytes_ = 0;
  std::vector<Tensor> results_;
};

namespace {

constexpr int64_t top_k = 2;

std::vector<int32_t> boundaries_of(const Sizes& s) {
  std::vector<int32_t> boundaries;
  for (int64_t first = 0; first < s.tokens; first += s.sequence)
    boundaries.push_back(static_cast<int32_t>(first));
  boundaries.push_back(static_cast<int32_t>(s.tokens));
  return boundaries;
}

template <auto Rotate>
Workload rope_case(TensorFactory& m, const Sizes& s) {
  std::vector<float> frequencies(s.head_size / 2);
  for (size_t i = 0; i < frequencies.size(); ++i)
    frequencies[i] = std::pow(0.8F, static_cast<float>(i));
  const Tensor table = rope_table(m.device(), frequencies, s.sequence);
  const Tensor x = m.in(s.tokens, s.heads * s.head_size), y = m.out(x.rows(), x.columns());
  return m.call(
      [=, boundaries = boundaries_of(s)] { Rotate(x, table, {boundaries, 1, 0, s.head_size}, y); });
}

template <AttentionBackend Backend, bool Backward>
Workload attention_case(TensorFactory& m, const Sizes& s) {
  const auto segments = packed_segments(boundaries_of(s), boundaries_of(s));
  const auto options = [=](std::span<const AttentionSegment> own) {
    return AttentionOptions{own, s.head_size, 1 / std::sqrt(static_cast<float>(s.head_size)),
                            Backend};
  };
  const Tensor q = m.in(s.tokens, s.heads * s.head_size),
               k = m.in(s.tokens, s.kv_heads * s.head_size), v = m.in(k.rows(), k.columns());
  const Tensor out = m.out(q.rows(), q.columns()), lse = m.out(s.tokens, s.heads, DType::f32);
  const auto forward = [=] { attention(q, k, v, options(segments), out, lse); };
  // Two products of two operations each, over the causal half.
  const double flops = 2.0 * static_cast<double>(q.size() * s.sequence);
  if (!Backward) return m.call(forward, flops);
  forward();
  const Tensor grad = m.in(q.rows(), q.columns());
  const AttentionGradients gradients{m.out(q.rows(), q.columns()), m.out(k.rows(), k.columns()),
                                     m.out(k.rows(), k.columns())};
  return m.call(
      [=] {
        attention_backward(q, k, v, out, lse, grad, options(segments), gradients, Write::overwrite);
      },
      2.5 * flops);
}

template <bool Backward>
Workload loss_case(TensorFactory& m, const Sizes& s) {
  const Tensor logits = m.in(s.tokens, s.vocabulary), labels = m.ids(s.tokens, s.vocabulary);
  const Tensor max = m.out(1, s.tokens, DType::f32), sums = m.out(s.tokens, 2, DType::f32);
  const Tensor losses = m.out(1, s.tokens, DType::f32), totals = m.out(1, 2, DType::f32);
  const VocabularyShard shard{0, s.vocabulary};
  const auto forward = [=] {
    cross_entropy_local(logits, labels, shard, max, sums);
    cross_entropy_rescale(max, max, sums);
    cross_entropy_loss(max, sums, labels, {}, losses, totals);
  };
  if (!Backward) return m.call(forward);
  forward();
  const Tensor grad = m.out(s.tokens, s.vocabulary);
  return m.call([=] { cross_entropy_backward(logits, labels, {}, shard, max, sums, 1, grad); });
}

struct Routed {
  Tensor logits, slots, sources, counts;
  Routing routing;

  Routed(TensorFactory& m, const Sizes& s)
      : logits(m.in(s.tokens, s.experts, DType::f32)),
        slots(m.out(s.tokens, top_k, DType::i32)),
        sources(m.out(1, s.tokens * top_k, DType::i32)),
        counts(m.out(1, s.experts, DType::i32)),
        routing{m.out(s.tokens, top_k, DType::i32), m.out(s.tokens, s.experts, DType::f32),
                m.out(1, s.tokens, DType::f32), m.out(2, s.experts, DType::f32)} {
    (*this)();
  }

  void operator()() const {
    route(logits, RouterOrder::top_k_then_softmax, {}, {}, routing);
    sort_by_expert(routing.choices, slots, sources, counts);
  }
};

const Case cases[] = {
    {"linear",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.hidden_in(), weight = m.in(s.hidden, s.hidden), y = m.hidden_out();
       return m.call([=] { linear(x, weight, {}, y); },
                     2.0 * static_cast<double>(x.size() * s.hidden));
     }},
    {"linear_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.hidden_in(), grad = m.hidden_in(), weight = m.in(s.hidden, s.hidden),
                    by_x = m.hidden_out();
       const Tensor by_weight = m.out(s.hidden, s.hidden, DType::f32),
                    by_bias = m.out(1, s.hidden, DType::f32);
       return m.call(
           [=] {
             linear_backward_input(grad, weight, by_x);
             linear_backward_weight(x, grad, by_weight, by_bias, Write::overwrite);
           },
           4.0 * static_cast<double>(x.size() * s.hidden));
     }},
    {"add",
     [](TensorFactory& m, const Sizes&) {
       const Tensor a = m.hidden_in(), b = m.hidden_in(), sum = m.hidden_out();
       return m.call([=] { add(a, b, sum); });
     }},
    {"scale, cast",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.hidden_in(), y = m.hidden_out(), other = m.hidden_in(),
                    wide = m.out(s.tokens, s.hidden, DType::f32);
       return m.call([=] {
         scale(x, 0.3F, y);
         cast(other, wide);
       });
     }},
    {"gather_rows, scatter_rows",
     [](TensorFactory& m, const Sizes& s) {
       std::vector<int32_t> order(s.tokens);
       std::iota(order.rbegin(), order.rend(), 0);
       const Tensor rows = from_ints(m.device(), order);
       const Tensor a = m.hidden_in(), b = m.hidden_in(), gathered = m.hidden_out(),
                    scattered = m.hidden_out();
       return m.call([=] {
         gather_rows(a, rows, gathered);
         scatter_rows(b, rows, scattered);
       });
     }},
    {"swiglu",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.in(s.tokens, 2 * s.hidden), y = m.hidden_out();
       return m.call([=] { swiglu(x, y); });
     }},
    {"swiglu_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.in(s.tokens, 2 * s.hidden), grad = m.hidden_in(),
                    y = m.out(s.tokens, 2 * s.hidden);
       return m.call([=] { swiglu_backward(x, grad, y); });
     }},
    {"embedding",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor table = m.hidden_in(), ids = m.ids(s.tokens, s.tokens), y = m.hidden_out();
       return m.call([=] { embedding(table, 0, ids, y); });
     }},
    {"embedding_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor grad = m.hidden_in(), ids = m.ids(s.tokens, s.tokens),
                    table = m.out(s.tokens, s.hidden, DType::f32);
       return m.call([=] { embedding_backward(grad, 0, ids, table); });
     }},
    {"rms_norm",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.hidden_in(), weight = m.in(1, s.hidden), y = m.hidden_out();
       return m.call([=] { rms_norm(x, weight, 1e-5F, y); });
     }},
    {"rms_norm_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.hidden_in(), weight = m.in(1, s.hidden), grad = m.hidden_in();
       const Tensor by_x = m.hidden_out(), by_weight = m.out(1, s.hidden, DType::f32);
       return m.call(
           [=] { rms_norm_backward(x, weight, 1e-5F, grad, by_x, by_weight, Write::overwrite); });
     }},
    {"rope", rope_case<rope>},
    {"rope_backward", rope_case<rope_backward>},
    {"flash_attention", attention_case<AttentionBackend::flash, false>, true},
    {"flash_attention_backward", attention_case<AttentionBackend::flash, true>, true},
    {"unfused_attention", attention_case<AttentionBackend::unfused, false>},
    {"unfused_attention_backward", attention_case<AttentionBackend::unfused, true>},
    {"attention_merge",
     [](TensorFactory& m, const Sizes& s) {
       const Tensor step = m.in(s.tokens, s.heads * s.head_size, DType::f32),
                    step_lse = m.in(s.tokens, s.heads, DType::f32);
       const Tensor out = m.out(s.tokens, step.columns(), DType::f32),
                    lse = m.out(s.tokens, s.heads, DType::f32);
       return m.call([=] { attention_merge(step, step_lse, out, lse); });
     }},
    {"cross_entropy", loss_case<false>},
    {"cross_entropy_backward", loss_case<true>},
    {"sum_of_squares",
     [](TensorFactory& m, const Sizes&) {
       const Tensor x = m.hidden_in(), total = m.out(1, 1, DType::f64);
       return m.call([=] { sum_of_squares(x, total, Write::overwrite); });
     }},
    {"adamw",
     [](TensorFactory& m, const Sizes& s) {
       const auto wide = [&] { return m.out(s.tokens, s.hidden, DType::f32); };
       const Tensor grad = m.in(s.tokens, s.hidden, DType::f32), rounded = m.hidden_out();
       const AdamWState state{wide(), wide(), wide()};
       Workload call =
           m.call([=] { adamw_step(grad, {.lr = 0.1, .weight_decay = 0.1}, state, rounded); });
       call.bytes += 3.0 * static_cast<double>(grad.bytes());  // the state is read too
       return call;
     }},
    {"route, sort_by_expert",
     [](TensorFactory& m, const Sizes& s) { return m.call(Routed(m, s)); }},
    {"route_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Routed r(m, s);
       const Tensor grad = m.in(s.tokens, s.experts, DType::f32),
                    out = m.out(s.tokens, s.experts, DType::f32);
       const Tensor loss = m.out(1, 1, DType::f32);
       return m.call([=] {
         const AuxiliaryLoss auxiliary{r.routing.statistics.slice_rows(0, 1), 1e-3F};
         auxiliary_loss(r.routing.statistics, auxiliary, loss);
         route_backward(r.logits, RouterOrder::top_k_then_softmax, r.routing.choices, grad,
                        auxiliary, out);
       });
     }},
    {"permute",
     [](TensorFactory& m, const Sizes& s) {
       const Routed r(m, s);
       const Tensor x = m.hidden_in(), y = m.out(s.tokens * top_k, s.hidden);
       return m.call([=] { permute(x, r.slots, y); });
     }},
    {"permute_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Routed r(m, s);
       const Tensor x = m.in(s.tokens * top_k, s.hidden), y = m.hidden_out();
       return m.call([=] { permute_backward(x, r.slots, y); });
     }},
    {"unpermute",
     [](TensorFactory& m, const Sizes& s) {
       const Routed r(m, s);
       const Tensor x = m.in(s.tokens * top_k, s.hidden), y = m.hidden_out();
       return m.call([=] { unpermute(x, r.slots, r.routing.choices, r.routing.weights, y); });
     }},
    {"unpermute_backward",
     [](TensorFactory& m, const Sizes& s) {
       const Routed r(m, s);
       const Tensor x = m.in(s.tokens * top_k, s.hidden), grad = m.hidden_in();
       const Tensor by_row = m.out(x.rows(), s.hidden),
                    by_weight = m.out(s.tokens, s.experts, DType::f32);
       return m.call([=] {
         unpermute_backward(x, r.slots, r.routing.choices, r.routing.weights, grad, by_row,
                            by_weight);
       });
     }},
    {"grouped_linear", [](TensorFactory& m, const Sizes& s) {
       const Tensor x = m.hidden_in(), y = m.hidden_out();
       const std::vector weights = {m.in(s.hidden, s.hidden), m.in(s.hidden, s.hidden),
                                    m.in(s.hidden, s.hidden)};
       const std::vector<int64_t> counts = {s.tokens / 3, 0, s.tokens - s.tokens / 3};
       return m.call([=] { grouped_linear(x, counts, weights, y); },
                     2.0 * static_cast<double>(x.size() * s.hidden));
     }}};

}  // namespace

Tensor random_tensor(Device& device, DType dtype, int64_t rows, int64_t columns, uint32_t seed) {
  std::vector<float> values(rows * columns);
  uint32_t counter = keys::mix32(seed + 1);
  for (float& value : values)
    value = static_cast<float>(keys::mix32(++counter) >> 8) * 0x1p-22F - 2;
  return from_floats(device, dtype, rows, columns, values);
}

Workload Case::prepare(Device& device, DType dtype, const Sizes& sizes) const {
  TensorFactory factory(device, dtype, sizes);
  return build(factory, sizes);
}

std::span<const Case> all_cases() { return cases; }

}  // namespace rankscope::selftest
