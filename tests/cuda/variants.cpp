#include "kernels/cuda/cuda.h"
#include "tests/kernels/harness.h"

namespace rankscope::kernels {

// Aligned rows take the kernels' 16-byte paths.
void on_every_variant(const std::function<void(Harness&)>& body) {
  if (const std::string reason = cuda_unavailable(); !reason.empty()) GTEST_SKIP() << reason;
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const bool aligned : {false, true}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + (aligned ? ", aligned" : ", unaligned"));
      Harness harness(make_cuda_device({.poison = true}), dtype, aligned);
      body(harness);
      if (testing::Test::HasFailure()) return;
    }
  }
}

}  // namespace rankscope::kernels
