#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/core/error.h"
#include "kernels/core/launch.h"
#include "kernels/core/tensor.h"

namespace rankscope::kernels {

struct KernelTable;

struct Library {
  std::string name;
  std::string version;
};

// Memory and one ordered queue of work. Kernels and transfers may return before they have run;
// host arguments are read before the call returns. One thread uses a device at a time, and the
// device outlives its tensors.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  // Contiguous and uninitialised. Freed memory is cached, so a repeated step takes no page faults.
  [[nodiscard]] Tensor allocate(DType dtype, int64_t rows, int64_t columns);
  [[nodiscard]] Tensor zeros(DType dtype, int64_t rows, int64_t columns);

  // The host side is contiguous, of the tensor's dtype and size. `download` waits for the queue.
  void upload(std::span<const std::byte> from, const Tensor& to);
  void download(const Tensor& from, std::span<std::byte> to);
  // The same bits, between tensors of one dtype and shape. See `cast` for the rest.
  void copy(const Tensor& from, const Tensor& to);
  // Floats, fp64, int32, int64 or uint8.
  void fill(const Tensor& tensor, double value);
  virtual void synchronize() = 0;

  // A GPU's number and stream. Absent where the host can read a tensor's address.
  struct Queue {
    int device_index = 0;
    void* stream = nullptr;
  };
  [[nodiscard]] virtual std::optional<Queue> queue() const { return std::nullopt; }

  // Lends the threads that compute on the host, if any: calls task(argument, i) for each i below
  // `count`, and waits for them all. It is no launch.
  virtual void run_on_host(void (*task)(void*, size_t), void* argument, size_t count) {
    for (size_t i = 0; i < count; ++i) task(argument, i);
  }

  // Names the work up to the matching end, for outside profilers.
  virtual void begin_range(const char* /*site*/, const char* /*name*/) {}
  virtual void end_range() {}

  // Bytes that tensors hold now, and the most that they ever held.
  [[nodiscard]] virtual size_t live_bytes() const = 0;
  [[nodiscard]] virtual size_t peak_bytes() const = 0;

  [[nodiscard]] virtual const Target& target() const = 0;
  // As seen in this process, such as {"highway_target", "AVX2"}.
  [[nodiscard]] virtual std::vector<Library> libraries() const = 0;

  // Null stops observing. With a CUDA target in `plan_for`, each kernel first shows the launches
  // that it would make there.
  void observe_launches(LaunchObserver* observer, std::optional<Target> plan_for = std::nullopt);

  // For the kernels themselves.
  [[nodiscard]] virtual const KernelTable& kernel_table() const = 0;
  [[nodiscard]] LaunchObserver* observer() const { return observer_; }
  [[nodiscard]] const std::optional<Target>& planned_target() const { return planned_target_; }

 private:
  // A back end receives checked, non-empty arguments.
  virtual std::shared_ptr<std::byte> allocate_bytes(size_t bytes) = 0;
  virtual void upload_bytes(const std::byte* from, const Tensor& to) = 0;
  virtual void download_bytes(const Tensor& from, std::byte* to) = 0;
  virtual void copy_bytes(const Tensor& from, const Tensor& to) = 0;
  virtual void fill_bytes(const Tensor& tensor, std::span<const std::byte> element) = 0;

  LaunchObserver* observer_ = nullptr;
  std::optional<Target> planned_target_;
};

struct CpuOptions {
  int threads = 1;      // the caller included
  std::string simd;     // one of cpu_simd_targets(); empty for the best
  bool poison = false;  // new tensors hold NaN (integers: -1), which exposes unwritten outputs
};

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options = {});

// The instruction sets that were compiled in and that this processor has, best first.
std::vector<std::string> cpu_simd_targets();

// A new tensor of these elements, which are of the host's type for `dtype`.
template <class Elements>
Tensor upload(Device& device, DType dtype, const Elements& elements, int64_t columns = 1) {
  Tensor tensor = device.allocate(dtype, std::ssize(elements) / columns, columns);
  device.upload(std::as_bytes(std::span(elements)), tensor);
  return tensor;
}

// Row by row, as the host's type for its dtype or as bytes. It waits for the queue.
template <class Element>
std::vector<Element> download(const Tensor& tensor) {
  std::vector<Element> elements(tensor.bytes() / sizeof(Element));
  tensor.device().download(tensor, std::as_writable_bytes(std::span(elements)));
  return elements;
}

// A new tensor with these values, rounded to `dtype` (a float).
Tensor from_floats(Device& device, DType dtype, int64_t rows, int64_t columns,
                   std::span<const float> values);
// A new int32 [n, 1] tensor.
Tensor from_ints(Device& device, std::span<const int32_t> values);
// The values of a float or an int32 tensor, row by row. These wait for the queue.
std::vector<float> to_floats(const Tensor& tensor);
std::vector<int32_t> to_ints(const Tensor& tensor);

}  // namespace rankscope::kernels
