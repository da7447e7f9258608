#pragma once

#include <cstdint>
#include <string>

namespace rankscope::kernels::cpu {

// A row-major matrix, which `transposed` turns before it is used.
struct Factor {
  const float* values = nullptr;
  int64_t stride = 0;
  bool transposed = false;
};

struct ProductShape {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
};

// c = a b, or c += a b. Extents are at least 1; they and the strides fit an int.
void blas_multiply(ProductShape shape, Factor a, Factor b, float* c, int64_t c_stride,
                   bool accumulate);

// For the whole process. OpenBLAS's own threads would cut the work by their number, and compete
// with the pool.
void keep_blas_on_calling_thread();

// With the processor that its kernels were chosen for.
std::string blas_version();

}  // namespace rankscope::kernels::cpu
