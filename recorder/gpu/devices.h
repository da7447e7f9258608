// A recording's work on GPUs: fingerprints that arrive late, and the tracing of kernels.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "recorder/gpu/device_module.h"

namespace rankscope::recorder {

class Devices {
 public:
  struct Pending {
    RankscopeWhere where{};
    std::string site;
    RankscopeId id = 0;
    uint32_t flags = 0;
    size_t element_bytes = 0;
    std::unique_ptr<DeviceJob> job;
  };
  using Deliver = std::function<void(const Pending&, const DeviceResult&)>;

  explicit Devices(Deliver deliver) : deliver_(std::move(deliver)) {}
  ~Devices() { finish(); }

  // Warns and goes on without, if that cannot be done.
  void trace_kernels(RankscopeRecorder* recorder);
  [[nodiscard]] bool traces_kernels() const { return detach_ != nullptr; }

  // Queues the fingerprint. If it cannot, the tensor stays pending for ever.
  void start(Pending pending, const DeviceRequest& request) noexcept;
  // The calling thread is within start(), so its CUDA calls are not the job's.
  [[nodiscard]] static bool starting();

  // Delivers what the devices still owe, as long as they make progress, and stops tracing.
  void finish();

 private:
  void run();

  Deliver deliver_;
  decltype(&rankscope_cupti_detach) detach_ = nullptr;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Pending> queue_;
  bool finishing_ = false;
  std::thread thread_;
};

}  // namespace rankscope::recorder
