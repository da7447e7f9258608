// Matrix products, by cuBLAS.
#include <fmt/format.h>

#include "kernels/cuda/cuda_device.h"

namespace rankscope::kernels::cuda {
namespace {

cudaDataType type_of(const Tensor& tensor) {
  if (tensor.dtype() == DType::f32) return CUDA_R_32F;
  return tensor.dtype() == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

Tensor widened(const Tensor& x) {
  if (x.dtype() == DType::f32) return x;
  Tensor wide = x.device().allocate(DType::f32, x.rows(), x.columns());
  convert(x, wide, Write::overwrite);
  return wide;
}

// cuBLAS is column-major, so it is given c' = b' a'.
void gemm(std::string_view kernel, const Product& product, float beta) {
  const auto& [a, b, c, bias, transpose_a, transpose_b] = product;
  const auto stride = [](const Tensor& x) { return std::max(x.row_stride(), x.columns()); };
  const auto op = [](bool transpose) { return transpose ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const float alpha = 1;
  const cublasStatus_t status =
      cublasGemmEx_64(CudaDevice::of(c).blas(), op(transpose_b), op(transpose_a), c.columns(),
                      c.rows(), transpose_a ? a.rows() : a.columns(), &alpha, b.address(),
                      type_of(b), stride(b), a.address(), type_of(a), stride(a), &beta, c.address(),
                      type_of(c), stride(c), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  if (status != CUBLAS_STATUS_SUCCESS)
    throw KernelError(fmt::format("{}: cuBLAS error: {}", kernel, cublasGetStatusString(status)));
}

void multiply_grouped(std::string_view kernel, std::span<const Product> products, Write write) {
  for (const Product& product : products) multiply(kernel, product, write);
}

}  // namespace

void multiply(std::string_view kernel, const Product& product, Write write) {
  if (product.c.size() == 0) return;
  Device& device = product.c.device();
  Product own = product;
  // cuBLAS takes factors of one dtype, and gives a result of that dtype or of fp32.
  if (own.a.dtype() != own.b.dtype()) {
    own.a = widened(own.a);
    own.b = widened(own.b);
  }
  const bool biased = own.bias.defined();
  const bool fits = own.c.dtype() == DType::f32 || (own.c.dtype() == own.a.dtype() &&
                                                    (!biased || own.bias.dtype() == own.c.dtype()));
  const bool direct = fits && !(biased && write == Write::accumulate);
  if (!direct) own.c = device.allocate(DType::f32, own.c.rows(), own.c.columns());
  if (biased) repeat_rows(own.bias, own.c);
  const bool adds = biased || (direct && write == Write::accumulate);
  if (own.a.size() > 0) {
    gemm(kernel, own, adds ? 1 : 0);
  } else if (!adds) {
    device.fill(own.c, 0);
  }
  if (!direct) convert(own.c, product.c, write);
}

void add_product_kernels(KernelTable& table) {
  table.multiply = multiply;
  table.multiply_grouped = multiply_grouped;
}

}  // namespace rankscope::kernels::cuda
