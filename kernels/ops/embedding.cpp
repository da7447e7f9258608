#include "kernels/ops/embedding.h"

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {

void embedding(const Tensor& table, int64_t first_id, const Tensor& ids, const Tensor& y) {
  Contract call("embedding");
  call.floats("table", table);
  call.vector("ids", ids, DType::i32);
  call.floats("y", y, ids.size(), table.columns());
  plan_elementwise(call, y);
  call.kernels().embedding(table, first_id, ids, y);
}

void embedding_backward(const Tensor& grad_y, int64_t first_id, const Tensor& ids,
                        const Tensor& grad_table) {
  Contract call("embedding_backward");
  call.floats("grad_y", grad_y);
  call.vector("ids", ids, DType::i32, grad_y.rows());
  call.matrix("grad_table", grad_table, DType::f32, Contract::any, grad_y.columns());
  if (grad_y.size() == 0) return;
  plan_launch(call, geometry::embedding_backward(call.operation(), grad_y.columns()));
  call.kernels().embedding_backward(grad_y, first_id, ids, grad_table);
}

}  // namespace rankscope::kernels
