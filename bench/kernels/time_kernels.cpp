// Times the kernels for compare_kernels.py, which sends one request a line:
//
//   KERNEL SIZE...   sets a workload up and runs it; answers with the peak bytes and checksums
//   time SECONDS     repeats the workload for that long; answers with its fastest run

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <map>
#include <numeric>
#include <sstream>

#include "kernels/core/device.h"
#include "kernels/ops/attention.h"
#include "kernels/ops/cross_entropy.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/moe.h"
#include "kernels/ops/norm.h"
#include "kernels/ops/optimizer.h"
#include "kernels/ops/rope.h"

namespace rankscope::kernels {
namespace {

using Sizes = std::vector<int64_t>;

// One forward and backward pass, which allocates its results as a training step does.
using Workload = std::function<std::vector<Tensor>()>;

// Makes the same values as the driver's class of this name.
class Inputs {
 public:
  explicit Inputs(Device& on) : device(on) {}

  // Uniform in [-bound, bound).
  Tensor uniform(int64_t rows, int64_t columns, float bound = 1) {
    std::vector<float> values(rows * columns);
    for (float& value : values) value = (static_cast<float>(next() >> 8) * 0x1p-23F - 1) * bound;
    return from_floats(device, DType::f32, rows, columns, values);
  }

  Tensor integers(int64_t count, int64_t end) {
    std::vector<int32_t> values(count);
    for (int32_t& value : values) value = static_cast<int32_t>(next() % end);
    return from_ints(device, values);
  }

  Device& device;

 private:
  uint32_t next() {
    uint32_t x = counter_++ * 0x9e3779b1U;
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
  }

  uint32_t counter_ = 0;
};

Tensor floats(const Tensor& beside, int64_t rows, int64_t columns) {
  return beside.device().allocate(DType::f32, rows, columns);
}

Tensor like(const Tensor& other) { return floats(other, other.rows(), other.columns()); }

std::vector<int32_t> boundaries_of(std::span<const int64_t> lengths) {
  std::vector<int32_t> boundaries(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), boundaries.begin() + 1);
  return boundaries;
}

// heads, head size, lengths...
Workload rope_workload(Inputs& inputs, const Sizes& sizes) {
  const int64_t head_size = sizes.at(1);
  const auto boundaries = boundaries_of(std::span(sizes).subspan(2));
  std::vector<float> frequencies(head_size / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    frequencies[i] = std::pow(1e4F, -2.0F * static_cast<float>(i) / static_cast<float>(head_size));
  }
  const Tensor table = rope_table(inputs.device, frequencies, boundaries.back());
  const Tensor x = inputs.uniform(boundaries.back(), sizes[0] * head_size);
  const Tensor grad_y = inputs.uniform(x.rows(), x.columns());
  return [=] {
    const RopeLayout layout{.cu_seqlens_padded = boundaries, .head_size = head_size};
    const Tensor y = like(x), grad_x = like(x);
    rope(x, table, layout, y);
    rope_backward(grad_y, table, layout, grad_x);
    return std::vector{y, grad_x};
  };
}

// tokens, vocabulary
Workload cross_entropy_workload(Inputs& inputs, const Sizes& sizes) {
  const int64_t tokens = sizes.at(0);
  const VocabularyShard shard{0, sizes.at(1)};
  const Tensor logits = inputs.uniform(tokens, shard.vocab_size, 4);
  const Tensor labels = inputs.integers(tokens, shard.vocab_size);
  return [=] {
    const Tensor max = floats(logits, tokens, 1), sums = floats(logits, tokens, 2);
    const Tensor totals = floats(logits, 1, 2), grad = like(logits);
    cross_entropy_local(logits, labels, shard, max, sums);
    cross_entropy_loss(max, sums, labels, Tensor(), like(max), totals);
    cross_entropy_backward(logits, labels, Tensor(), shard, max, sums, 1, grad);
    return std::vector{totals.slice_columns(0, 1), grad};
  };
}

// heads, key heads, head size, lengths...
Workload attention_workload(Inputs& inputs, const Sizes& sizes) {
  const int64_t heads = sizes.at(0), head_size = sizes.at(2);
  const auto boundaries = boundaries_of(std::span(sizes).subspan(3));
  const auto segments = packed_segments(boundaries, boundaries);
  const Tensor q = inputs.uniform(boundaries.back(), heads * head_size, 2);
  const Tensor k = inputs.uniform(q.rows(), sizes[1] * head_size, 2);
  const Tensor v = inputs.uniform(k.rows(), k.columns());
  const Tensor grad_out = inputs.uniform(q.rows(), q.columns());
  return [=] {
    const AttentionOptions options{segments, head_size,
                                   1 / std::sqrt(static_cast<float>(head_size))};
    const Tensor out = like(q), lse = floats(q, q.rows(), heads);
    attention(q, k, v, options, out, lse);
    const AttentionGradients grad{like(q), like(k), like(v)};
    attention_backward(q, k, v, out, lse, grad_out, options, grad, Write::overwrite);
    return std::vector{out, grad.q, grad.k, grad.v};
  };
}

// tokens, hidden, an expert's width, experts, k
Workload moe_workload(Inputs& inputs, const Sizes& sizes) {
  const int64_t tokens = sizes.at(0), hidden = sizes.at(1), width = sizes.at(2);
  const int64_t experts = sizes.at(3), k = sizes.at(4);
  const Tensor x = inputs.uniform(tokens, hidden);
  const Tensor grad_y = inputs.uniform(tokens, hidden);
  const Tensor router = inputs.uniform(experts, hidden, 0.1F);
  std::vector<Tensor> fc1, fc2;
  for (int64_t expert = 0; expert < experts; ++expert) {
    fc1.push_back(inputs.uniform(2 * width, hidden, 0.1F));
    fc2.push_back(inputs.uniform(hidden, width, 0.1F));
  }
  return [=] {
    constexpr RouterOrder order = RouterOrder::top_k_then_softmax;
    const auto ints = [&](int64_t rows, int64_t columns) {
      return x.device().allocate(DType::i32, rows, columns);
    };
    const Tensor logits = floats(x, tokens, experts);
    const Routing routing{ints(tokens, k), like(logits), floats(x, tokens, 1)};
    const Tensor slots = ints(tokens, k), device_counts = ints(experts, 1);
    linear(x, router, Tensor(), logits);
    route(logits, order, Tensor(), Tensor(), routing);
    sort_by_expert(routing.choices, slots, ints(tokens, k), device_counts);
    Sizes counts(experts);
    std::ranges::copy(to_ints(device_counts), counts.begin());

    const Tensor permuted = floats(x, tokens * k, hidden), results = like(permuted), y = like(x);
    const Tensor gate_up = floats(x, tokens * k, 2 * width), active = floats(x, tokens * k, width);
    permute(x, slots, permuted);
    grouped_linear(permuted, counts, fc1, gate_up);
    swiglu(gate_up, active);
    grouped_linear(active, counts, fc2, results);
    unpermute(results, slots, routing.choices, routing.weights, y);

    std::vector<Tensor> grad_fc1, grad_fc2;
    std::ranges::transform(fc1, std::back_inserter(grad_fc1), like);
    std::ranges::transform(fc2, std::back_inserter(grad_fc2), like);
    const Tensor grad_rows = like(results), grad_weights = like(logits);
    const Tensor grad_active = like(active), grad_gate_up = like(gate_up), grad_x = like(x);
    unpermute_backward(results, slots, routing.choices, routing.weights, grad_y, grad_rows,
                       grad_weights);
    grouped_linear_backward_weight(active, grad_rows, counts, grad_fc2, Write::overwrite);
    grouped_linear_backward_input(grad_rows, counts, fc2, grad_active);
    swiglu_backward(gate_up, grad_active, grad_gate_up);
    grouped_linear_backward_weight(permuted, grad_gate_up, counts, grad_fc1, Write::overwrite);
    grouped_linear_backward_input(grad_gate_up, counts, fc1, grad_rows);
    permute_backward(grad_rows, slots, grad_x);

    const Tensor grad_logits = like(logits), grad_router = like(router), through_router = like(x);
    route_backward(logits, order, routing.choices, grad_weights, {}, grad_logits);
    linear_backward_weight(x, grad_logits, grad_router, Tensor(), Write::overwrite);
    linear_backward_input(grad_logits, router, through_router);
    add(grad_x, through_router, grad_x);
    return std::vector{y, grad_x, grad_router, grad_fc1[0], grad_fc2[0]};
  };
}

// rows, in, out
Workload linear_workload(Inputs& inputs, const Sizes& sizes) {
  const Tensor x = inputs.uniform(sizes.at(0), sizes.at(1));
  const Tensor weight = inputs.uniform(sizes.at(2), x.columns());
  const Tensor grad_y = inputs.uniform(x.rows(), weight.rows());
  return [=] {
    const Tensor y = like(grad_y), grad_x = like(x), grad_weight = like(weight);
    linear(x, weight, Tensor(), y);
    linear_backward_input(grad_y, weight, grad_x);
    linear_backward_weight(x, grad_y, grad_weight, Tensor(), Write::overwrite);
    return std::vector{y, grad_x, grad_weight};
  };
}

// rows, columns
Workload rms_norm_workload(Inputs& inputs, const Sizes& sizes) {
  const Tensor x = inputs.uniform(sizes.at(0), sizes.at(1));
  const Tensor weight = inputs.uniform(1, x.columns());
  const Tensor grad_y = inputs.uniform(x.rows(), x.columns());
  return [=] {
    const Tensor y = like(x), grad_x = like(x), grad_weight = like(weight);
    rms_norm(x, weight, 1e-5F, y);
    rms_norm_backward(x, weight, 1e-5F, grad_y, grad_x, grad_weight, Write::overwrite);
    return std::vector{y, grad_x, grad_weight};
  };
}

// rows, columns of the output
Workload swiglu_workload(Inputs& inputs, const Sizes& sizes) {
  const Tensor gate_up = inputs.uniform(sizes.at(0), 2 * sizes.at(1), 4);
  const Tensor grad_y = inputs.uniform(sizes[0], sizes[1]);
  return [=] {
    const Tensor y = like(grad_y), grad = like(gate_up);
    swiglu(gate_up, y);
    swiglu_backward(gate_up, grad_y, grad);
    return std::vector{y, grad};
  };
}

// parameters
Workload adamw_workload(Inputs& inputs, const Sizes& sizes) {
  const int64_t n = sizes.at(0);
  const AdamWState state{inputs.uniform(1, n, 0.01F), inputs.device.zeros(DType::f32, 1, n),
                         inputs.device.zeros(DType::f32, 1, n)};
  const Tensor grad = inputs.uniform(1, n);
  return [=, step = int64_t{0}]() mutable {
    adamw_step(grad, {.lr = 0.01, .weight_decay = 0.1, .step = ++step}, state, Tensor());
    return std::vector{state.weight};
  };
}

const std::map<std::string, Workload (*)(Inputs&, const Sizes&)> workloads = {
    {"rope", rope_workload},           {"cross_entropy", cross_entropy_workload},
    {"attention", attention_workload}, {"moe", moe_workload},
    {"linear", linear_workload},       {"rms_norm", rms_norm_workload},
    {"swiglu", swiglu_workload},       {"adamw", adamw_workload},
};

// A weighted sum of magnitudes, so that it depends on where the values are.
double checksum(const Tensor& tensor) {
  const std::vector<float> values = to_floats(tensor);
  double sum = 0;
  for (size_t i = 0; i < values.size(); ++i) sum += std::abs(values[i]) * double(1 + i % 7);
  return sum;
}

double fastest_run(const Workload& workload, double seconds) {
  const auto now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
  };
  double fastest = INFINITY;
  for (const double end = now() + seconds; now() < end;) {
    const double start = now();
    workload().front().device().synchronize();
    fastest = std::min(fastest, now() - start);
  }
  return fastest;
}

void serve(int threads) {
  std::unique_ptr<Device> device;
  Workload workload;
  std::cout << std::setprecision(10);
  for (std::string line; std::getline(std::cin, line); std::cout << '\n' << std::flush) {
    std::istringstream words(line);
    std::string request;
    words >> request;
    if (double seconds = 0; request == "time" && words >> seconds) {
      std::cout << fastest_run(workload, seconds);
      continue;
    }
    if (!workloads.contains(request)) throw std::runtime_error("unknown request: " + line);
    workload = nullptr;
    device = make_cpu_device({.threads = threads});
    Inputs inputs(*device);
    workload = workloads.at(request)(inputs, Sizes(std::istream_iterator<int64_t>(words), {}));
    const std::vector<Tensor> results = workload();
    std::cout << device->peak_bytes();
    for (const Tensor& result : results) std::cout << ' ' << checksum(result);
  }
}

}  // namespace
}  // namespace rankscope::kernels

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::runtime_error("usage: time_kernels THREADS");
    rankscope::kernels::serve(std::stoi(argv[1]));
  } catch (const std::exception& error) {
    std::cerr << "time_kernels: " << error.what() << '\n';
    return 2;
  }
}
