// What the reruns of all operations share.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "formats/trace/conventions.h"
#include "kernels/reference/dense.h"
#include "runtime/replay/rerun.h"

namespace rankscope::replay {

namespace reference = kernels::reference;
namespace names = trace::tensor_names;
using kernels::DType;
using kernels::Tensor;
using Reruns = std::vector<Rerun>;

// An input, for the kernel and for the reference.
struct Operand {
  Tensor tensor;
  Matrix matrix;
};

inline std::vector<int32_t> integers(const Matrix& matrix) {
  return {matrix.values.begin(), matrix.values.end()};
}

inline double norm_of(const Matrix& matrix) { return std::sqrt(reference::sum_of_squares(matrix)); }

inline Matrix columns_of(const Matrix& matrix, int64_t first, int64_t count) {
  if (first < 0 || count < 0 || first + count > matrix.columns) {
    throw kernels::KernelError("an input has fewer columns than the model's sizes imply");
  }
  Matrix part(matrix.rows, count);
  for (int64_t row = 0; row < part.rows; ++row) {
    for (int64_t column = 0; column < count; ++column)
      part(row, column) = matrix(row, first + column);
  }
  return part;
}

inline Matrix side_by_side(const std::vector<const Matrix*>& parts) {
  Matrix joined(parts.at(0)->rows, 0);
  for (const Matrix* part : parts) {
    if (part->rows != joined.rows) throw kernels::KernelError("inputs differ in their rows");
    joined.columns += part->columns;
  }
  for (int64_t row = 0; row < joined.rows; ++row) {
    for (const Matrix* part : parts)
      joined.values.insert(joined.values.end(), part->row(row).begin(), part->row(row).end());
  }
  return joined;
}

// Each rerun calls the kernel before the reference, because only the kernel checks shapes.
struct OperationCall {
  kernels::Device& device;
  const RecordedOperation& op;
  Carried& carried;

  [[nodiscard]] bool backward() const { return op.phase == "backward"; }
  // The same call on each rank that it spans; or itself.
  [[nodiscard]] std::vector<OperationCall> members() const {
    std::vector<OperationCall> calls;
    for (const RecordedOperation& member : op.members) calls.push_back({device, member, carried});
    if (calls.empty()) calls.push_back(*this);
    return calls;
  }

  [[nodiscard]] size_t count() const { return op.inputs->size(); }
  [[nodiscard]] const RecordedTensor& recorded(size_t index) const { return op.inputs->at(index); }

  [[nodiscard]] Operand operand(DType dtype, Matrix matrix) const {
    if (kernels::is_integer(dtype)) {
      return {kernels::from_ints(device, integers(matrix)).reshape(matrix.rows, matrix.columns),
              std::move(matrix)};
    }
    const std::vector<float> values(matrix.values.begin(), matrix.values.end());
    return {kernels::from_floats(device, dtype, matrix.rows, matrix.columns, values),
            std::move(matrix)};
  }

  [[nodiscard]] Operand input(size_t index) const {
    return operand(recorded(index).dtype, *recorded(index).values);
  }

  // An input as the operation read it, if it recorded that.
  [[nodiscard]] Operand as_read(size_t index, const std::string& name) const {
    const auto found = op.inside.find(name);
    if (found == op.inside.end() || !found->second.values) return input(index);
    return operand(found->second.dtype, *found->second.values);
  }

  // For an operation with one result: its output, or in the backward pass its input's gradient.
  [[nodiscard]] Reruns result(Tensor kernel, Matrix exact, double least_norm = 0) const {
    return {{backward() ? names::grad_input : names::output, std::move(kernel), std::move(exact),
             least_norm}};
  }

  [[nodiscard]] Tensor like(const Tensor& other) const {
    return device.allocate(other.dtype(), other.rows(), other.columns());
  }
  [[nodiscard]] Tensor floats(int64_t rows, int64_t columns) const {
    return device.allocate(DType::f32, rows, columns);
  }
};

enum class Heads : uint8_t { query, key, value };

// An input that may be part of the joint projection's output.
Operand heads(const OperationCall& call, size_t index, Heads which);

// Adds the reference's term to a weight's gradient, and returns the kernel's sum to add its own to.
const Tensor& add_term(const OperationCall& call, const std::string& site, const std::string& name,
                       const Matrix& term, int64_t rows);

std::optional<std::string> missing_terms(const RecordedOperation& op, const Carried& carried);
std::optional<std::string> missing_updates(const RecordedOperation& op, const Carried& carried);

// Each operation takes its inputs in the order that runtime/model lists them.
Reruns rerun_rope(const OperationCall& call);
Reruns rerun_attention(const OperationCall& call);
Reruns rerun_accumulation(const OperationCall& call);
Reruns rerun_adamw(const OperationCall& call);
Reruns rerun_router(const OperationCall& call);
Reruns rerun_permutation(const OperationCall& call);
Reruns rerun_combination(const OperationCall& call);
Reruns rerun_experts(const OperationCall& call);

}  // namespace rankscope::replay
