#include "viewer/diff/noise/producers.h"

namespace rankscope::analysis {

const Record* hooked_producer(const WholeTensor& tensor) {
  const Record* operation = tensor.shards.front().operation;
  const bool inferred = operation != nullptr && operation->scope_begin().inputs_inferred();
  return inferred && role_of(tensor) != trace::TENSOR_ROLE_PARAMETER_GRADIENT ? operation : nullptr;
}

trace::OperationClass class_at(const std::string& site, const Assembly& assembly) {
  for (auto at = assembly.tensors().lower_bound({Phase::forward, site});
       at != assembly.tensors().end() && at->first.site == site; ++at) {
    const Record* operation = at->second.shards.front().operation;
    // A module's input has its caller's operation, and local tensors come from single operators.
    if (operation != nullptr && operation->site() == site &&
        role_of(at->second) != trace::TENSOR_ROLE_LOCAL &&
        operation->scope_begin().operation_class() > trace::OPERATION_CLASS_OTHER)
      return operation->scope_begin().operation_class();
  }
  return trace::OPERATION_CLASS_OTHER;
}

trace::OperationClass class_of(const WholeTensor& tensor, const Assembly& assembly) {
  const Shard& shard = tensor.shards.front();
  if (shard.operation == nullptr || shard.operation->has_collective())
    return class_at(tensor.key.site, assembly);
  const trace::OperationClass own = shard.operation->scope_begin().operation_class();
  // In format 1.0, the class that was guessed for a gradient's operation is its site's already.
  const bool inherits = role_of(tensor) == trace::TENSOR_ROLE_PARAMETER_GRADIENT &&
                        own == trace::OPERATION_CLASS_OTHER &&
                        shard.first().header().format_minor() > 0;
  return inherits ? class_at(tensor.key.site, assembly) : own;
}

}  // namespace rankscope::analysis
