#pragma once

#include <vector>

#include "kernels/core/device.h"
#include "runtime/parallel/placement.h"

namespace rankscope::runtime {

using kernels::download;
using kernels::DType;
using kernels::Tensor;

// A tensor that flows between operations: its memory, its place in the whole, and its record.
struct Value {
  Tensor data;
  Placement placement;
  // Where it was made. The strings belong to the model, which outlives its values.
  const char* site = "";
  const char* name = "";
  int32_t role = RANKSCOPE_ROLE_ACTIVATION;
  RankscopeId id = 0;

  [[nodiscard]] bool defined() const { return data.defined(); }

  // Some of the columns, under the same record. `columns` says what they are.
  [[nodiscard]] Value slice_columns(int64_t first, const AxisRef& columns) const {
    Value part = *this;
    part.data = data.slice_columns(first, columns->size);
    part.placement.columns = columns;
    return part;
  }

  // Stands for this value as an operation's input, without keeping its memory.
  [[nodiscard]] Value reference() const { return {.id = id}; }
};

using Values = std::vector<Value>;

}  // namespace rankscope::runtime
