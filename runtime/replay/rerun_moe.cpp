#include <algorithm>

#include "kernels/ops/elementwise.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/moe.h"
#include "kernels/reference/moe.h"
#include "runtime/replay/call.h"

namespace rankscope::replay {
namespace {

constexpr int token_copy_shift = 52;

reference::Choices choices_of(const OperationCall& call, const Tensor& choices) {
  const std::vector<int32_t> flat = kernels::to_ints(choices);
  reference::Choices result(choices.rows());
  for (int64_t i = 0; i < choices.size(); ++i) {
    if (flat[i] >= call.op.integer("num_experts")) {
      throw kernels::KernelError("a token chose an expert that does not exist");
    }
    if (flat[i] >= 0) result[i / choices.columns()].push_back(flat[i]);
  }
  return result;
}

// One token's visit to one expert. In order of experts, visit i is row i of a permuted tensor.
struct Visit {
  int32_t expert = 0;
  int32_t token = 0;
  auto operator<=>(const Visit&) const = default;
};

struct Order {
  Tensor slots;               // by the kernel
  std::vector<Visit> visits;  // without it
};

Order order_of(const OperationCall& call, const Tensor& choices) {
  Order order{call.like(choices)};
  const reference::Choices chosen = choices_of(call, choices);
  for (int32_t token = 0; token < std::ssize(chosen); ++token) {
    for (const int32_t expert : chosen[token]) order.visits.push_back({expert, token});
  }
  std::ranges::sort(order.visits);
  kernels::sort_by_expert(choices, order.slots, call.device.allocate(DType::i32, choices.size(), 1),
                          call.device.allocate(DType::i32, call.op.integer("num_experts"), 1));
  return order;
}

void require_rows(const Matrix& permuted, const Order& order) {
  if (permuted.rows != std::ssize(order.visits)) {
    throw kernels::KernelError("the permuted rows are not as many as the choices");
  }
}

// The load-balancing loss, for the kernel, and its exact gradient on this rank's logits.
struct Balance {
  kernels::AuxiliaryLoss loss;
  Matrix gradient;
};

Balance balance_of(const OperationCall& call, const Matrix& logits, reference::Choices chosen) {
  const auto factor = static_cast<float>(call.op.real("aux_loss_factor"));
  if (factor == 0) return {{}, Matrix(logits.rows, logits.columns)};
  for (const OperationCall& member : call.members()) {
    if (member.op.rank == call.op.rank) continue;
    std::ranges::move(choices_of(call, member.input(2).tensor), std::back_inserter(chosen));
  }
  // Other ranks' tokens enter only through the counts, so their logits may be anything.
  Matrix all = logits;
  all.rows = std::ssize(chosen);
  all.values.resize(all.rows * all.columns);
  Matrix gradient = reference::scale(reference::auxiliary_loss_backward(all, chosen), factor);
  gradient.rows = logits.rows;
  gradient.values.resize(logits.values.size());
  const Operand statistics = call.operand(DType::f32, reference::router_statistics(all, chosen));
  return {{statistics.tensor.slice_rows(0, 1), factor}, std::move(gradient)};
}

}  // namespace

Reruns rerun_router(const OperationCall& call) {
  const Operand x = call.input(0);
  const Operand weight = call.input(1);
  const int64_t tokens = x.matrix.rows;
  const Tensor logits = call.floats(tokens, weight.matrix.rows);
  kernels::linear(x.tensor, weight.tensor, {}, logits);
  const Matrix exact_logits = reference::linear(x.matrix, weight.matrix, {});
  const bool normalise = call.op.integer("moe_router_pre_softmax") == 0;
  const auto order = normalise ? kernels::RouterOrder::top_k_then_softmax
                               : kernels::RouterOrder::softmax_then_top_k;

  if (call.backward()) {
    const Operand choices = call.input(2);
    const Operand grad = call.input(3);
    const reference::Choices chosen = choices_of(call, choices.tensor);
    const Balance balance = balance_of(call, exact_logits, chosen);
    const Tensor grad_logits = call.like(logits);
    const Tensor grad_x = call.like(x.tensor);
    kernels::route_backward(logits, order, choices.tensor, grad.tensor, balance.loss, grad_logits);
    kernels::linear_backward_input(grad_logits, weight.tensor, grad_x);
    const auto exact = reference::linear_backward(
        x.matrix, weight.matrix,
        reference::add(balance.gradient, reference::router_weights_backward(
                                             exact_logits, chosen, normalise, grad.matrix)));
    kernels::linear_backward_weight(
        x.tensor, grad_logits,
        add_term(call, call.recorded(1).site, call.recorded(1).name, exact.weight, tokens), {},
        kernels::Write::accumulate);
    return call.result(grad_x, exact.x);
  }

  // The recorded choices stand, since a near tie may fall either way.
  const auto recorded = call.op.inside.find(names::choices);
  const bool known = recorded != call.op.inside.end() && recorded->second.values;
  const Tensor forced =
      known ? call.operand(DType::i32, *recorded->second.values).tensor : Tensor();
  std::vector<int32_t> real;
  for (const int64_t key : call.recorded(0).rows) real.push_back(key >= 0 ? 1 : 0);
  const kernels::Routing routing{
      call.device.allocate(DType::i32, tokens, call.op.integer("moe_router_topk")),
      call.like(logits), call.floats(tokens, 1)};
  kernels::route(logits, order, kernels::from_ints(call.device, real), forced, routing);
  return call.result(
      routing.weights,
      reference::router_weights(exact_logits, choices_of(call, routing.choices), normalise));
}

Reruns rerun_permutation(const OperationCall& call) {
  const Operand x = call.input(0);
  const Order order = order_of(call, call.input(1).tensor);
  std::vector<int32_t> tokens(order.visits.size());
  std::ranges::transform(order.visits, tokens.begin(), &Visit::token);
  const bool backward = call.backward();
  const Tensor y = call.device.allocate(
      x.tensor.dtype(), backward ? order.slots.rows() : std::ssize(tokens), x.matrix.columns);
  if (!backward) {
    kernels::permute(x.tensor, order.slots, y);
    return call.result(y, reference::gather_rows(x.matrix, tokens));
  }
  require_rows(x.matrix, order);
  kernels::permute_backward(x.tensor, order.slots, y);
  return call.result(y, reference::gather_rows_backward(x.matrix, tokens, y.rows()));
}

Reruns rerun_combination(const OperationCall& call) {
  const Operand rows = call.input(0);
  const Operand weights = call.input(1);
  const Tensor choices = call.input(2).tensor;
  const Order order = order_of(call, choices);
  require_rows(rows.matrix, order);
  const int64_t width = rows.matrix.columns;
  if (!call.backward()) {
    const Tensor y = call.device.allocate(rows.tensor.dtype(), choices.rows(), width);
    kernels::unpermute(rows.tensor, order.slots, choices, weights.tensor, y);
    Matrix exact(y.rows(), width);
    for (int64_t row = 0; row < rows.matrix.rows; ++row) {
      const auto [expert, token] = order.visits[row];
      for (int64_t i = 0; i < width; ++i)
        exact(token, i) += weights.matrix(token, expert) * rows.matrix(row, i);
    }
    return call.result(y, std::move(exact));
  }
  const Operand grad = call.input(3);
  const Tensor by_row = call.like(rows.tensor);
  const Tensor by_weight = call.like(weights.tensor);
  kernels::unpermute_backward(rows.tensor, order.slots, choices, weights.tensor, grad.tensor,
                              by_row, by_weight);
  Matrix exact_rows(by_row.rows(), width);
  Matrix exact_weights(by_weight.rows(), by_weight.columns());
  for (int64_t row = 0; row < rows.matrix.rows; ++row) {
    const auto [expert, token] = order.visits[row];
    for (int64_t i = 0; i < width; ++i) {
      exact_rows(row, i) = weights.matrix(token, expert) * grad.matrix(token, i);
      exact_weights(token, expert) += rows.matrix(row, i) * grad.matrix(token, i);
    }
  }
  return {{names::grad_input, by_row, std::move(exact_rows)},
          {"grad_probabilities", by_weight, std::move(exact_weights)}};
}

// One expert at a time. A row's key names its expert.
Reruns rerun_experts(const OperationCall& call) {
  const bool backward = call.backward();
  const RecordedTensor& x = call.recorded(0);
  const size_t first_weight = backward ? 3 : 2;
  const auto experts = static_cast<int64_t>((call.count() - first_weight) / 2);
  const Tensor result = call.device.zeros(x.dtype, x.values->rows, x.values->columns);
  Matrix exact(x.values->rows, x.values->columns);
  for (int64_t expert = 0; expert < experts; ++expert) {
    std::vector<int32_t> rows;
    for (int32_t row = 0; row < std::ssize(x.rows); ++row) {
      if (x.rows[row] >> token_copy_shift == call.op.integer("ep_rank") * experts + expert + 1)
        rows.push_back(row);
    }
    const auto own = [&](const RecordedTensor& all) {
      return call.operand(all.dtype, reference::gather_rows(*all.values, rows));
    };
    const Operand input = own(x);
    const Operand fc1 = call.input(first_weight + 2 * expert);
    const Operand fc2 = call.input(first_weight + 2 * expert + 1);
    const Tensor gate_up = call.device.allocate(x.dtype, input.matrix.rows, fc1.matrix.rows);
    const Tensor middle = call.device.allocate(x.dtype, input.matrix.rows, fc2.matrix.columns);
    const Tensor out = call.like(input.tensor);
    const std::vector<int64_t> count = {input.matrix.rows};
    kernels::grouped_linear(input.tensor, count, {&fc1.tensor, 1}, gate_up);
    kernels::swiglu(gate_up, middle);
    const Matrix exact_gate_up = reference::linear(input.matrix, fc1.matrix, {});
    const Matrix exact_middle = reference::swiglu(exact_gate_up);
    Matrix exact_out;
    if (backward) {
      const Operand grad = own(call.recorded(1));
      const Tensor grad_gate_up = call.like(gate_up);
      const auto by_weight = [&](size_t index, const Tensor& in, const Tensor& grad_out,
                                 const Matrix& term) {
        const RecordedTensor& owner = call.recorded(first_weight + 2 * expert + index);
        kernels::grouped_linear_backward_weight(
            in, grad_out, count, {&add_term(call, owner.site, owner.name, term, count[0]), 1},
            kernels::Write::accumulate);
      };
      const Tensor grad_middle = call.like(middle);
      kernels::grouped_linear_backward_input(grad.tensor, count, {&fc2.tensor, 1}, grad_middle);
      kernels::swiglu_backward(gate_up, grad_middle, grad_gate_up);
      kernels::grouped_linear_backward_input(grad_gate_up, count, {&fc1.tensor, 1}, out);
      const auto second = reference::linear_backward(exact_middle, fc2.matrix, grad.matrix);
      const auto first = reference::linear_backward(
          input.matrix, fc1.matrix, reference::swiglu_backward(exact_gate_up, second.x));
      by_weight(0, input.tensor, grad_gate_up, first.weight);
      by_weight(1, middle, grad.tensor, second.weight);
      exact_out = first.x;
    } else {
      kernels::grouped_linear(middle, count, {&fc2.tensor, 1}, out);
      exact_out = reference::linear(exact_middle, fc2.matrix, {});
    }
    kernels::scatter_rows(out, kernels::from_ints(call.device, rows), result);
    exact = reference::add(exact, reference::gather_rows_backward(exact_out, rows, exact.rows));
  }
  return call.result(result, std::move(exact));
}

}  // namespace rankscope::replay
