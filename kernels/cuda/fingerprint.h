// The fingerprint of a tensor in device memory, computed on the tensor's own stream. Nothing here
// waits for the GPU. Unlike the other kernels, it adds its doubles in no fixed order; the hash and
// the counts are exact.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "kernels/fingerprint/fingerprint.h"

namespace rankscope::kernels::cuda {

class PendingFingerprint {
 public:
  struct Wanted {
    bool row_projections = false;
    bool values = false;
  };

  // For a tensor without a placement error, on the current device. Throws KernelError.
  PendingFingerprint(const PlacedTensor& tensor, Wanted wanted, cudaStream_t stream);
  PendingFingerprint(const PendingFingerprint&) = delete;
  PendingFingerprint& operator=(const PendingFingerprint&) = delete;
  ~PendingFingerprint();

  // Throws KernelError if the device has failed.
  [[nodiscard]] bool ready() const;

  // These need ready(). The values are row-major.
  [[nodiscard]] Fingerprint fingerprint() const;
  [[nodiscard]] std::vector<float> row_projections() const;
  [[nodiscard]] std::span<const std::byte> values() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace rankscope::kernels::cuda
