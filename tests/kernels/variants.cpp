#include "tests/kernels/harness.h"

namespace rankscope::kernels {

// Each SIMD target. The best one runs with one thread and with three, which must give the same
// bits.
void on_every_variant(const std::function<void(Harness&)>& body) {
  const std::vector<std::string> targets = cpu_simd_targets();
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    for (const std::string& simd : targets) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " on " + simd);
      Harness single({.threads = 1, .simd = simd, .poison = true}, dtype);
      body(single);
      if (testing::Test::HasFailure()) return;
      if (simd != targets.front()) continue;
      Harness threaded({.threads = 3, .simd = simd, .poison = true}, dtype);
      body(threaded);
      EXPECT_TRUE(threaded.result_bits() == single.result_bits()) << "threads changed the bits";
    }
  }
}

}  // namespace rankscope::kernels
