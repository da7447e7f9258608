// The operations that depend on earlier ones: sums over microbatches, and Adam's moments.
#include <algorithm>
#include <numeric>

#include "kernels/ops/optimizer.h"
#include "runtime/replay/call.h"

namespace rankscope::replay {
namespace {

// The operation has one output, which is named after the weight.
const Carried::Gradient* find_gradient(const RecordedOperation& op, const Carried& carried) {
  if (op.inside.size() != 1) return nullptr;
  const std::string& name = op.inside.begin()->first;
  const auto found = carried.gradients.find({op.step, op.site, name.substr(0, name.rfind('.'))});
  return found == carried.gradients.end() ? nullptr : &found->second;
}

std::pair<std::string, std::string> updated_weight(const RecordedOperation& op) {
  return {op.inputs->back().site, op.inputs->back().name};
}

// A sharded optimizer updates only the rows, or in a vector the columns, whose gradient it holds.
Matrix share_of(const RecordedTensor& weight, const RecordedTensor& gradient) {
  const auto places = [](const std::vector<int64_t>& all, const std::vector<int64_t>& some) {
    const auto first = std::ranges::search(all, some).begin() - all.begin();
    if (first + some.size() > all.size())
      throw kernels::KernelError("the gradient is not that of a part of the weight");
    return first;
  };
  std::vector<int32_t> rows(gradient.rows.size());
  std::iota(rows.begin(), rows.end(), places(weight.rows, gradient.rows));
  return columns_of(reference::gather_rows(*weight.values, rows),
                    places(weight.columns, gradient.columns), std::ssize(gradient.columns));
}

}  // namespace

const Tensor& add_term(const OperationCall& call, const std::string& site, const std::string& name,
                       const Matrix& term, int64_t rows) {
  auto& gradients = call.carried.gradients;
  gradients.erase(gradients.begin(), gradients.lower_bound({call.op.step, "", ""}));
  Carried::Gradient& sum = gradients[{call.op.step, site, name}];
  if (sum.reference.rows != term.rows || sum.reference.columns != term.columns) {
    sum = {call.device.zeros(DType::f32, term.rows, term.columns), Matrix(term.rows, term.columns)};
  }
  sum.reference = reference::add(sum.reference, term);
  sum.rows += rows;
  sum.largest_term = std::max(sum.largest_term, norm_of(term));
  for (const RecordedTensor& input : *call.op.inputs) {
    if (input.dtype == DType::bf16 || input.dtype == DType::f16) sum.computed_in = input.dtype;
  }
  return sum.kernel;
}

std::optional<std::string> missing_terms(const RecordedOperation& op, const Carried& carried) {
  const Carried::Gradient* sum = find_gradient(op, carried);
  if (sum != nullptr && sum->rows == op.reduction_length) return std::nullopt;
  return "it sums terms from operations that were not replayed; leave out --site";
}

std::optional<std::string> missing_updates(const RecordedOperation& op, const Carried& carried) {
  const auto found = carried.moments.find(updated_weight(op));
  const int64_t seen = found == carried.moments.end() ? 0 : found->second.updates;
  if (seen + 1 == op.integer("update_number") && op.inside.size() == 1) return std::nullopt;
  return "its moments come from the gradients of all earlier steps; record and replay those too";
}

Reruns rerun_accumulation(const OperationCall& call) {
  const Carried::Gradient& sum = *find_gradient(call.op, call.carried);
  return {{call.op.inside.begin()->first, sum.kernel, sum.reference, sum.largest_term,
           sum.computed_in}};
}

Reruns rerun_adamw(const OperationCall& call) {
  const RecordedOperation& op = call.op;
  const Operand grad = call.input(0);
  const Operand weight = call.operand(DType::f32, share_of(op.inputs->back(), call.recorded(0)));
  Carried::Moments& moments = call.carried.moments[updated_weight(op)];
  if (moments.updates++ == 0) {
    moments.exact_first = moments.exact_second = Matrix(grad.matrix.rows, grad.matrix.columns);
    moments.first = call.operand(DType::f32, moments.exact_first).tensor;
    moments.second = call.operand(DType::f32, moments.exact_second).tensor;
  }
  const reference::AdamW adamw{op.real("lr"), op.real("beta1"), op.real("beta2"),
                               op.real("epsilon"), op.real("weight_decay")};
  const auto factor = static_cast<float>(op.real("grad_factor"));
  const Tensor update = call.like(grad.tensor);
  kernels::adamw_update(grad.tensor,
                        {adamw.lr, adamw.beta1, adamw.beta2, adamw.epsilon, adamw.weight_decay,
                         moments.updates, factor},
                        {weight.tensor, moments.first, moments.second}, update);
  // In 16-bit training the decay comes from a master weight, which the trace holds only rounded.
  const double rounding = op.inputs->back().dtype == DType::f32 ? 0 : 0x1p-8;
  return {{.name = op.inside.begin()->first,
           .kernel = update,
           .reference = reference::adamw_update(
               adamw, moments.updates, reference::scale(grad.matrix, factor), weight.matrix,
               moments.exact_first, moments.exact_second),
           .uncertainty = rounding * adamw.lr * adamw.weight_decay * norm_of(weight.matrix)}};
}

}  // namespace rankscope::replay
