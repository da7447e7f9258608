#include "runtime/replay/rerun.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "kernels/ops/cross_entropy.h"
#include "kernels/ops/elementwise.h"
#include "kernels/ops/embedding.h"
#include "kernels/ops/linear.h"
#include "kernels/ops/norm.h"
#include "runtime/replay/call.h"

namespace rankscope::replay {
namespace {

void require_ids(const OperationCall& call, const Matrix& ids, bool labels) {
  const int64_t size = call.op.integer("vocab_size");
  for (const double id : ids.values) {
    if ((id >= 0 && id < static_cast<double>(size)) || (labels && id == -100)) continue;
    throw kernels::KernelError(fmt::format("{} {:.0f} is outside the vocabulary of {}",
                                           labels ? "label" : "token id", id, size));
  }
}

Reruns rerun_add(const OperationCall& call) {
  const Operand a = call.input(0);
  const Operand b = call.input(1);
  const Tensor sum = call.like(a.tensor);
  kernels::add(a.tensor, b.tensor, sum);
  return call.result(sum, reference::add(a.matrix, b.matrix));
}

Reruns rerun_norm(const OperationCall& call) {
  const Operand x = heads(call, 0, call.op.site.ends_with("k_norm") ? Heads::key : Heads::query);
  const Operand weight = call.input(1);
  const auto epsilon = static_cast<float>(call.op.real("norm_epsilon"));
  const Tensor y = call.like(x.tensor);
  if (!call.backward()) {
    kernels::rms_norm(x.tensor, weight.tensor, epsilon, y);
    return call.result(y, reference::rms_norm(x.matrix, weight.matrix, epsilon));
  }
  const Operand grad = call.input(2);
  if (grad.tensor.size() != x.tensor.size() || x.matrix.columns % weight.tensor.size() != 0)
    throw kernels::KernelError("the gradient, the input and the weight do not fit each other");
  const auto exact = reference::rms_norm_backward(x.matrix, weight.matrix, epsilon, grad.matrix);
  kernels::rms_norm_backward(x.tensor, weight.tensor, epsilon, grad.tensor, y,
                             add_term(call, call.recorded(1).site, call.recorded(1).name,
                                      exact.weight, x.tensor.size() / weight.tensor.size()),
                             kernels::Write::accumulate);
  return call.result(y, exact.x);
}

Reruns rerun_linear(const OperationCall& call) {
  const Operand x = call.input(0);
  const Operand weight = call.input(1);
  const Operand bias = call.count() > 2 ? call.input(2) : Operand();
  const Tensor y = call.device.allocate(x.tensor.dtype(), x.matrix.rows, weight.matrix.rows);
  kernels::linear(x.tensor, weight.tensor, bias.tensor, y);
  return call.result(y, reference::linear(x.matrix, weight.matrix, bias.matrix));
}

Reruns rerun_linear_backward(const OperationCall& call) {
  const Operand x = call.input(call.count() - 2);
  const Operand weight = call.input(call.count() - 1);
  std::vector<const Matrix*> parts;
  for (size_t part = 0; part + 2 < call.count(); ++part)
    parts.push_back(&*call.recorded(part).values);
  const Operand grad = call.operand(call.recorded(0).dtype, side_by_side(parts));
  const Tensor grad_x = call.like(x.tensor);
  kernels::linear_backward_input(grad.tensor, weight.tensor, grad_x);
  const auto exact = reference::linear_backward(x.matrix, weight.matrix, grad.matrix);
  const RecordedTensor& owner = call.recorded(call.count() - 1);
  kernels::linear_backward_weight(
      x.tensor, grad.tensor, add_term(call, owner.site, owner.name, exact.weight, x.matrix.rows),
      add_term(call, owner.site, trace::tensor_names::bias, exact.bias, x.matrix.rows),
      kernels::Write::accumulate);
  return call.result(grad_x, exact.x);
}

Reruns rerun_swiglu(const OperationCall& call) {
  const Operand x = call.input(0);
  if (!call.backward()) {
    const Tensor y = call.device.allocate(x.tensor.dtype(), x.matrix.rows, x.matrix.columns / 2);
    kernels::swiglu(x.tensor, y);
    return call.result(y, reference::swiglu(x.matrix));
  }
  const Operand grad = call.input(1);
  const Tensor grad_x = call.like(x.tensor);
  kernels::swiglu_backward(x.tensor, grad.tensor, grad_x);
  return call.result(grad_x, reference::swiglu_backward(x.matrix, grad.matrix));
}

Reruns rerun_embedding(const OperationCall& call) {
  require_ids(call, *call.recorded(0).values, false);
  const Operand ids = call.input(0);
  const RecordedTensor& owner = call.recorded(call.count() - 1);
  const Matrix& table = *owner.values;
  const int64_t first = call.op.integer("tp_rank") * table.rows;
  std::vector<int32_t> rows = integers(ids.matrix);
  for (int32_t& row : rows) {
    const bool frozen = call.backward() && row == call.op.integer("padding_id");
    row = frozen ? -1 : row - static_cast<int32_t>(first);
  }
  if (!call.backward()) {
    const Tensor y = call.device.allocate(owner.dtype, ids.matrix.rows, table.columns);
    kernels::embedding(call.input(1).tensor, first, ids.tensor, y);
    return call.result(y, reference::gather_rows(table, rows));
  }
  const Operand grad = call.input(1);
  if (grad.matrix.rows != ids.matrix.rows)
    throw kernels::KernelError("the gradient has other rows than the tokens");
  const Matrix term = reference::gather_rows_backward(grad.matrix, rows, table.rows);
  kernels::embedding_backward(grad.tensor, 0, kernels::from_ints(call.device, rows),
                              add_term(call, owner.site, owner.name, term, grad.matrix.rows));
  return {};
}

Reruns rerun_loss(const OperationCall& call) {
  require_ids(call, *call.recorded(1).values, true);
  std::vector<const Matrix*> shards;
  for (const OperationCall& member : call.members()) shards.push_back(&*member.recorded(0).values);
  const Operand logits = call.operand(call.recorded(0).dtype, side_by_side(shards));
  const Operand labels = call.input(1);
  const Operand mask = call.as_read(2, names::loss_mask);
  for (const double weight : mask.matrix.values) {
    if (weight == 0 || weight == 1) continue;
    throw kernels::KernelError(
        fmt::format("the loss mask holds {:g}, and not only 0 and 1", weight));
  }
  const int64_t tokens = logits.matrix.rows;
  const kernels::VocabularyShard shard{0, call.op.integer("vocab_size")};
  const Tensor max = call.floats(tokens, 1);
  const Tensor sums = call.floats(tokens, 2);
  kernels::cross_entropy_local(logits.tensor, labels.tensor, shard, max, sums);
  const Matrix real = columns_of(logits.matrix, 0, shard.vocab_size);
  if (!call.backward()) {
    const Tensor losses = call.floats(tokens, 1);
    kernels::cross_entropy_loss(max, sums, labels.tensor, mask.tensor, losses, call.floats(1, 2));
    Matrix expected(tokens, 1);
    expected.values = reference::cross_entropy(real, integers(labels.matrix), mask.matrix).values;
    return {{names::token_losses, losses, std::move(expected), 1}};
  }
  const auto factor = static_cast<float>(call.op.real("factor"));
  const Tensor grad = call.like(logits.tensor);
  kernels::cross_entropy_backward(logits.tensor, labels.tensor, mask.tensor, shard, max, sums,
                                  factor, grad);
  const Matrix exact = reference::scale(
      reference::cross_entropy_backward(real, integers(labels.matrix), mask.matrix), factor);
  const int64_t width = call.recorded(0).values->columns;
  const int64_t first = call.op.integer("tp_rank") * width;
  const Tensor own = call.device.allocate(grad.dtype(), tokens, width);
  call.device.copy(grad.slice_columns(first, width), own);
  const int64_t first_real = std::min(first, exact.columns);
  return call.result(
      own, columns_of(exact, first_real, std::min(width, exact.columns - first_real)), factor);
}

using Handler = Reruns (*)(const OperationCall&);

// A name stands for its backward operation too.
Handler find_handler(std::string_view name) {
  if (name == "linear_backward") return rerun_linear_backward;
  static const std::map<std::string_view, Handler> handlers = {{"add", rerun_add},
                                                               {"rms_norm", rerun_norm},
                                                               {"linear", rerun_linear},
                                                               {"swiglu", rerun_swiglu},
                                                               {"embedding", rerun_embedding},
                                                               {"cross_entropy", rerun_loss},
                                                               {"rope", rerun_rope},
                                                               {"attention", rerun_attention},
                                                               {"route", rerun_router},
                                                               {"permute", rerun_permutation},
                                                               {"unpermute", rerun_combination},
                                                               {"experts", rerun_experts},
                                                               {"accumulate", rerun_accumulation},
                                                               {"adamw", rerun_adamw}};
  const auto found = handlers.find(name.substr(0, name.rfind("_backward")));
  return found == handlers.end() ? nullptr : found->second;
}

}  // namespace

std::optional<std::string> obstacle(const RecordedOperation& op, const Carried& carried) {
  if (op.name == "gradient_norm") return "it spans all ranks; `rankscope explain` checks it";
  if (find_handler(op.name) == nullptr) return "it reads data or state that no trace holds";
  if (op.inputs && op.name == "accumulate") return missing_terms(op, carried);
  if (op.inputs && op.name == "adamw") return missing_updates(op, carried);
  return std::nullopt;
}

std::vector<Rerun> rerun(kernels::Device& device, const RecordedOperation& op, Carried& carried) {
  return find_handler(op.name)({device, op, carried});
}

}  // namespace rankscope::replay
