#include "kernels/ops/cross_entropy.h"

#include "kernels/core/contract.h"
#include "kernels/ops/cuda_plan.h"
#include "kernels/ops/kernel_table.h"

namespace rankscope::kernels {
namespace {

void check_statistics(Contract& call, const Tensor& max, const Tensor& sums, int64_t tokens) {
  call.vector("max", max, DType::f32, tokens);
  call.matrix("sums", sums, DType::f32, tokens, 2);
}

void check_shard(Contract& call, const Tensor& logits, const Tensor& labels,
                 VocabularyShard shard) {
  call.floats("logits", logits);
  call.vector("labels", labels, DType::i32, logits.rows());
  call.require(shard.first_id >= 0 && shard.vocab_size > 0,
               "a shard cannot start at id {} of a vocabulary of {}", shard.first_id,
               shard.vocab_size);
}

}  // namespace

void cross_entropy_local(const Tensor& logits, const Tensor& labels, VocabularyShard shard,
                         const Tensor& max, const Tensor& sums) {
  Contract call("cross_entropy_local");
  check_shard(call, logits, labels, shard);
  check_statistics(call, max, sums, logits.rows());
  plan_launch(call,
              geometry::rows(call.operation(), logits.rows(), logits.columns(), geometry::batch));
  call.kernels().cross_entropy_local(logits, labels, shard, max, sums);
}

void cross_entropy_rescale(const Tensor& local_max, const Tensor& global_max, const Tensor& sums) {
  Contract call("cross_entropy_rescale");
  call.vector("local_max", local_max, DType::f32);
  check_statistics(call, global_max, sums, local_max.size());
  plan_elementwise(call, sums);
  call.kernels().cross_entropy_rescale(local_max, global_max, sums);
}

void cross_entropy_loss(const Tensor& max, const Tensor& sums, const Tensor& labels,
                        const Tensor& mask, const Tensor& token_losses, const Tensor& totals) {
  Contract call("cross_entropy_loss");
  call.vector("labels", labels, DType::i32);
  check_statistics(call, max, sums, labels.size());
  if (mask.defined()) call.vector("mask", mask, DType::f32, labels.size());
  call.vector("token_losses", token_losses, DType::f32, labels.size());
  call.vector("totals", totals, DType::f32, 2);
  plan_launch(call, geometry::single_block(call.operation()));
  call.kernels().cross_entropy_loss(max, sums, labels, mask, token_losses, totals);
}

void cross_entropy_backward(const Tensor& logits, const Tensor& labels, const Tensor& mask,
                            VocabularyShard shard, const Tensor& max, const Tensor& sums,
                            float factor, const Tensor& grad_logits) {
  Contract call("cross_entropy_backward");
  check_shard(call, logits, labels, shard);
  check_statistics(call, max, sums, logits.rows());
  if (mask.defined()) call.vector("mask", mask, DType::f32, logits.rows());
  call.floats_like("grad_logits", grad_logits, logits);
  plan_elementwise(call, grad_logits);
  call.kernels().cross_entropy_backward(logits, labels, mask, shard, max, sums, factor,
                                        grad_logits);
}

}  // namespace rankscope::kernels
