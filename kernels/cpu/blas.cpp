#include "kernels/cpu/blas.h"

#include <cblas.h>

namespace rankscope::kernels::cpu {

void blas_multiply(ProductShape shape, Factor a, Factor b, float* c, int64_t c_stride,
                   bool accumulate) {
  cblas_sgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
              b.transposed ? CblasTrans : CblasNoTrans, shape.rows, shape.columns, shape.depth, 1,
              a.values, a.stride, b.values, b.stride, accumulate ? 1 : 0, c, c_stride);
}

void keep_blas_on_calling_thread() { openblas_set_num_threads(1); }

std::string blas_version() { return openblas_get_config(); }

}  // namespace rankscope::kernels::cpu
