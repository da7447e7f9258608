// Finds the class of the operation that produced a tensor, as the trace states it.
#pragma once

#include "viewer/diff/measure/comparison.h"

namespace rankscope::analysis {

// Hooks file a tensor under the module that receives it, although it comes out of another module's
// code: this operation. Null for other recordings, and for the gradient of a weight.
const Record* hooked_producer(const WholeTensor& tensor);

// Of the site's forward operation. A site's weights are updated outside that operation.
trace::OperationClass class_at(const std::string& site, const Assembly& assembly);

// That of its own operation. A weight's gradient, a collective's result and a tensor outside any
// operation take their site's. `assembly` holds `tensor`.
trace::OperationClass class_of(const WholeTensor& tensor, const Assembly& assembly);

inline bool has_softmax(trace::OperationClass kind) {
  return kind == trace::OPERATION_CLASS_ATTENTION || kind == trace::OPERATION_CLASS_SOFTMAX;
}

}  // namespace rankscope::analysis
