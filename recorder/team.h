// Shares the fingerprint of a large tensor among the job's OpenMP threads, which would otherwise
// spin until its next operation.
#pragma once

#include <array>
#include <span>

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::recorder {

class Team {
 public:
  // Looks for an OpenMP runtime in the process. Without one, the caller does all the work.
  Team();

  // The tensor alone decides how it is cut, so the result is the same for any number of threads.
  kernels::Fingerprint fingerprint(const kernels::PlacedTensor& tensor,
                                   std::span<float> row_projections);

 private:
  // GOMP_parallel, which GNU's, LLVM's and Intel's runtimes all export.
  void (*parallel_)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  std::array<kernels::Fingerprint, 16> parts_;
};

}  // namespace rankscope::recorder
