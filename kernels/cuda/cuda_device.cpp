#include "kernels/cuda/cuda_device.h"

#include <fmt/format.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <cstdint>

namespace rankscope::kernels {
namespace cuda {
namespace {

// A device that is newer than all that we know gets the limits of the newest.
Target target_of(const cudaDeviceProp& properties) {
  Target target = known_targets().at(1);
  for (const Target& known : known_targets()) {
    if (known.sm != 0 && known.sm <= properties.major * 10 + properties.minor) target = known;
  }
  target.max_shared_bytes = static_cast<int64_t>(properties.sharedMemPerBlockOptin);
  return target;
}

// One side of a copy.
struct Pitched {
  Pitched(const void* host, size_t row_bytes) : data(const_cast<void*>(host)), pitch(row_bytes) {}
  explicit Pitched(const Tensor& tensor)
      : data(tensor.address()), pitch(tensor.row_stride() * size_of(tensor.dtype())) {}

  void* data;
  size_t pitch;
};

size_t row_bytes(const Tensor& tensor) { return tensor.columns() * size_of(tensor.dtype()); }

void copy_rows(const Pitched& from, const Pitched& to, const Tensor& shape, cudaMemcpyKind kind,
               cudaStream_t stream) {
  const size_t width = row_bytes(shape);
  const bool whole = shape.rows() == 1 || (from.pitch == width && to.pitch == width);
  check(whole ? cudaMemcpyAsync(to.data, from.data, shape.bytes(), kind, stream)
              : cudaMemcpy2DAsync(to.data, to.pitch, from.data, from.pitch, width, shape.rows(),
                                  kind, stream),
        "copy");
}

}  // namespace

CudaDevice::CudaDevice(const CudaOptions& options) : poison_(options.poison) {
  if (const std::string reason = cuda_unavailable(); !reason.empty()) throw KernelError(reason);
  int count = 0;
  check(cudaGetDeviceCount(&count), "counting the GPUs");
  index_ = options.local_rank % count;
  check(cudaSetDevice(index_), "choosing a GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index_), "describing the GPU");
  name_ = properties.name;
  target_ = target_of(properties);

  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  stream_.reset(stream, cudaStreamDestroy);
  // By default the pool returns its memory to the driver at every synchronisation.
  cudaMemPool_t pool = nullptr;
  uint64_t keep = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, index_), "finding the memory pool");
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep), "keeping memory");

  cublasHandle_t blas = nullptr;
  if (cublasCreate(&blas) != CUBLAS_STATUS_SUCCESS) throw KernelError("cuBLAS cannot start");
  blas_.reset(blas, cublasDestroy);
  cublasSetStream(blas, stream);
  cublasSetMathMode(blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);

  for (const auto add :
       {add_elementwise_kernels, add_norm_kernels, add_product_kernels, add_rope_kernels,
        add_attention_kernels, add_unfused_attention_kernels, add_cross_entropy_kernels,
        add_optimizer_kernels, add_router_kernels, add_permutation_kernels}) {
    add(table_);
  }
}

void CudaDevice::synchronize() {
  check(cudaStreamSynchronize(cuda_stream()), "waiting for the GPU");
}

void CudaDevice::begin_range(const char* site, const char* name) {
  const bool sited = site != nullptr && *site != '\0';
  nvtxRangePushA(sited ? fmt::format("{} {}", site, name).c_str() : name);
}

void CudaDevice::end_range() { nvtxRangePop(); }

std::vector<Library> CudaDevice::libraries() const {
  const auto dotted = [](auto get) {
    int version = 0;
    get(&version);
    return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  };
  int blas = 0;
  cublasGetVersion(blas_.get(), &blas);
  return {{"gpu", name_},
          {"cuda_runtime", dotted(cudaRuntimeGetVersion)},
          {"cuda_driver", dotted(cudaDriverGetVersion)},
          {"cublas", fmt::format("{}.{}.{}", blas / 10000, blas / 100 % 100, blas % 100)}};
}

void CudaDevice::announce(const LaunchPlan& plan) const {
  if (observer() != nullptr) observer()->on_launch(plan, target_, /*planned=*/false);
  if (const std::string error = launch_error(plan, target_); !error.empty())
    throw KernelError(fmt::format("{} cannot be launched: {}", plan.kernel, error));
}

std::shared_ptr<std::byte> CudaDevice::allocate_bytes(size_t bytes) {
  void* memory = nullptr;
  const cudaError_t error = cudaMallocAsync(&memory, bytes, cuda_stream());
  if (error == cudaErrorMemoryAllocation) {
    throw OutOfMemory(
        fmt::format("cannot allocate {} bytes on the GPU, with {} in use", bytes, live_bytes_));
  }
  check(error, "allocate");
  peak_bytes_ = std::max(peak_bytes_, live_bytes_ += bytes);
  std::shared_ptr<std::byte> owner(static_cast<std::byte*>(memory), [this, bytes](std::byte* own) {
    live_bytes_ -= bytes;
    cudaFreeAsync(own, cuda_stream());
  });
  if (poison_) check(cudaMemsetAsync(memory, 0xff, bytes, cuda_stream()), "poison");
  return owner;
}

// CUDA has read pageable memory by the time that the call returns.
void CudaDevice::upload_bytes(const std::byte* from, const Tensor& to) {
  copy_rows({from, row_bytes(to)}, Pitched(to), to, cudaMemcpyHostToDevice, cuda_stream());
}

void CudaDevice::download_bytes(const Tensor& from, std::byte* to) {
  copy_rows(Pitched(from), {to, row_bytes(from)}, from, cudaMemcpyDeviceToHost, cuda_stream());
  synchronize();
}

void CudaDevice::copy_bytes(const Tensor& from, const Tensor& to) {
  if (from.address() == to.address()) return;
  copy_rows(Pitched(from), Pitched(to), to, cudaMemcpyDeviceToDevice, cuda_stream());
}

void CudaDevice::fill_bytes(const Tensor& tensor, std::span<const std::byte> element) {
  if (!tensor.contiguous() || std::ranges::count(element, element[0]) != std::ssize(element))
    return fill_elements(tensor, element);
  check(cudaMemsetAsync(Pitched(tensor).data, std::to_integer<int>(element[0]), tensor.bytes(),
                        cuda_stream()),
        "fill");
}

}  // namespace cuda

std::string cuda_unavailable() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess && count > 0) return {};
  if (error == cudaSuccess || error == cudaErrorNoDevice) return "this machine has no CUDA GPU";
  if (error == cudaErrorInsufficientDriver) {
    return fmt::format("this machine has no NVIDIA driver, or one too old for CUDA {}.{}",
                       CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  }
  return fmt::format("CUDA cannot start: {}", cudaGetErrorString(error));
}

std::unique_ptr<Device> make_cuda_device(const CudaOptions& options) {
  return std::make_unique<cuda::CudaDevice>(options);
}

}  // namespace rankscope::kernels
