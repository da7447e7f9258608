// Shares the fingerprint of a large tensor among the job's threads, which would otherwise spin
// until its next operation.
#pragma once

#include <array>
#include <span>

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::recorder {

// A thread pool that the job lends, as in RankscopeTensor.
struct LentThreads {
  void (*run_tasks)(void* pool, void (*task)(void*, size_t), void* argument, size_t count);
  void* pool;
};

class FingerprintThreads {
 public:
  // May look for an OpenMP runtime in the process. Without one, the caller does all the work.
  explicit FingerprintThreads(bool use_openmp);

  // Lent threads come before OpenMP's. With either, the tensor alone decides how it is cut, so the
  // result is the same for any number of threads.
  kernels::Fingerprint fingerprint(const kernels::PlacedTensor& tensor,
                                   std::span<float> row_projections, LentThreads lent);

 private:
  bool use_openmp_;
  // GOMP_parallel, which GNU's, LLVM's and Intel's runtimes all export.
  void (*parallel_)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  std::array<kernels::Fingerprint, 16> parts_;
};

}  // namespace rankscope::recorder
