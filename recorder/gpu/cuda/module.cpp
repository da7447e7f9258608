// librankscope-cuda: fingerprints CUDA tensors for librankscope.
#include <optional>

#include "kernels/cuda/error.h"
#include "kernels/cuda/fingerprint.h"
#include "recorder/gpu/device_module.h"

namespace rankscope::recorder {
namespace {

using kernels::cuda::check;
using kernels::cuda::PendingFingerprint;

// The job's own choice of device must come out unchanged.
class OnDevice {
 public:
  explicit OnDevice(int index) {
    int current = 0;
    check(cudaGetDevice(&current), "fingerprint");
    if (current == index) return;
    check(cudaSetDevice(index), "fingerprint");
    before_ = current;
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (before_) cudaSetDevice(*before_);
  }

 private:
  std::optional<int> before_;
};

class CudaJob final : public DeviceJob {
 public:
  CudaJob(const DeviceRequest& request, cudaStream_t stream)
      : device_(request.device_index),
        pending_(request.tensor, {request.row_projections, request.values}, stream) {}

  Status poll(DeviceResult& result) noexcept override {
    try {
      // Otherwise a query would spoil a graph that another thread is capturing, and would make a
      // context on device 0.
      auto mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      check(cudaSetDevice(device_), "fingerprint");
      if (!pending_.ready()) return Status::running;
      projections_ = pending_.row_projections();
      result = {pending_.fingerprint(), projections_, pending_.values()};
      return Status::done;
    } catch (const std::exception&) {
      return Status::failed;
    }
  }

 private:
  int device_;
  PendingFingerprint pending_;
  std::vector<float> projections_;
};

}  // namespace
}  // namespace rankscope::recorder

rankscope::recorder::DeviceJob* rankscope_cuda_start(
    const rankscope::recorder::DeviceRequest* request) noexcept {
  try {
    const rankscope::recorder::OnDevice device(request->device_index);
    auto* stream = static_cast<cudaStream_t>(request->stream);
    auto capture = cudaStreamCaptureStatusNone;
    if (cudaStreamIsCapturing(stream, &capture) != cudaSuccess ||
        capture != cudaStreamCaptureStatusNone)
      return nullptr;
    return std::make_unique<rankscope::recorder::CudaJob>(*request, stream).release();
  } catch (const std::exception&) {
    return nullptr;
  }
}
