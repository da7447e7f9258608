#pragma once

#include <cstdint>

#include "kernels/cpu/blas.h"
#include "kernels/cpu/simd/routines.h"

namespace rankscope::kernels::cpu {

// Does what blas_multiply does, for the experts' products. Those have few rows, and weights that
// are not in cache, so OpenBLAS spends a fifth of its time copying both factors and zeroing c. This
// copies b once, reads a where it lies unless it is transposed, and does not zero c.
void panel_multiply(const Routines& simd, ProductShape shape, Factor a, Factor b, float* c,
                    int64_t c_stride, bool accumulate, float* workspace);

int64_t panel_workspace_floats(const Routines& simd, ProductShape shape);

}  // namespace rankscope::kernels::cpu
