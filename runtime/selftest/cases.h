// Every kernel, as a call that any device can make on the same values.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kernels/core/device.h"

namespace rankscope::selftest {

struct Sizes {
  int64_t tokens, hidden, vocabulary, heads, kv_heads, head_size, sequence, experts;
};

struct Workload {
  std::function<void()> run;
  // After the first run.
  std::vector<kernels::Tensor> results;
  // The least that it must move, or if arithmetic limits it, compute.
  double bytes = 0;
  double flops = 0;
};

class TensorFactory;

struct Case {
  const char* name;
  Workload (*build)(TensorFactory&, const Sizes&);
  // Wider heads run other code, with more shared memory than a kernel gets unasked.
  bool depends_on_head_size = false;

  [[nodiscard]] Workload prepare(kernels::Device& device, kernels::DType dtype,
                                 const Sizes& sizes) const;
};

std::span<const Case> all_cases();

// The same on every device.
kernels::Tensor random_tensor(kernels::Device& device, kernels::DType dtype, int64_t rows,
                              int64_t columns, uint32_t seed = 0);

}  // namespace rankscope::selftest
