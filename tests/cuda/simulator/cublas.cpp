#include <cublas_v2.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/cuda/simulator/numbers.h"
#include "tests/cuda/simulator/simulator.h"

using namespace rankscope::simulator;

namespace {

DType dtype_of(cudaDataType type) {
  return type == CUDA_R_32F ? DType::f32 : type == CUDA_R_16BF ? DType::bf16 : DType::f16;
}

// `count` vectors of `length`, which lie along the stored columns or else across them.
std::vector<double> vectors_of(const void* data, cudaDataType type, int64_t stride, bool along,
                               int64_t count, int64_t length) {
  std::vector<double> values(count * length);
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < length; ++j)
      values[i * length + j] =
          read_number(dtype_of(type), data, along ? i * stride + j : j * stride + i);
  }
  return values;
}

cudaStream_t& stream_of(cublasHandle_t handle) { return *reinterpret_cast<cudaStream_t*>(handle); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are cuBLAS's names.
cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = reinterpret_cast<cublasHandle_t>(new cudaStream_t());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete &stream_of(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  stream_of(handle) = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetVersion(cublasHandle_t, int* version) {
  *version = CUBLAS_VERSION;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }
const char* cublasGetStatusString(cublasStatus_t) { return "the call was refused"; }

// Refuses what the manual says that cuBLAS does.
cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a,
                               cublasOperation_t op_b, int64_t m, int64_t n, int64_t k,
                               const void* alpha, const void* a, cudaDataType a_type, int64_t lda,
                               const void* b, cudaDataType b_type, int64_t ldb, const void* beta,
                               void* c, cudaDataType c_type, int64_t ldc,
                               cublasComputeType_t compute, cublasGemmAlgo_t) {
  if (a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F) ||
      compute != CUBLAS_COMPUTE_32F)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  if (lda < std::max<int64_t>(1, op_a == CUBLAS_OP_N ? m : k) ||
      ldb < std::max<int64_t>(1, op_b == CUBLAS_OP_N ? k : n) || ldc < std::max<int64_t>(1, m)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  enqueue(stream_of(handle), [=, factor = *static_cast<const float*>(alpha),
                              keep = *static_cast<const float*>(beta)] {
    const std::vector<double> rows = vectors_of(a, a_type, lda, op_a != CUBLAS_OP_N, m, k);
    const std::vector<double> columns = vectors_of(b, b_type, ldb, op_b == CUBLAS_OP_N, n, k);
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < m; ++i) {
        const double sum = std::transform_reduce(rows.data() + i * k, rows.data() + (i + 1) * k,
                                                 columns.data() + j * k, 0.0);
        const double old = keep == 0 ? 0 : keep * read_number(dtype_of(c_type), c, j * ldc + i);
        write_number(dtype_of(c_type), c, j * ldc + i, factor * sum + old);
      }
    }
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}
// NOLINTEND(readability-identifier-naming)
