// The two ways to multiply fp32 matrices: OpenBLAS, and our own panels.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/cpu/simd/routines.h"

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

// Does what blas_multiply does, for the experts' products. Those have few rows, and weights that
// are not in cache, so OpenBLAS spends a fifth of its time copying both factors and zeroing c. This
// copies b once, reads a where it lies unless it is transposed, and does not zero c.
void panel_multiply(const Routines& simd, ProductShape shape, Factor a, Factor b, float* c,
                    int64_t c_stride, bool accumulate, float* workspace);

int64_t panel_workspace_floats(const Routines& simd, ProductShape shape);

}  // namespace rankscope::kernels::cpu
