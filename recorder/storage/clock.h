// The time of a record: CLOCK_MONOTONIC, by way of the processor's counter where that is possible.
#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>

namespace rankscope::recorder {

inline uint64_t now_ns(clockid_t clock = CLOCK_MONOTONIC) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + static_cast<uint64_t>(time.tv_nsec);
}

// clock_gettime waits for all earlier instructions, which makes it half the cost of a record. This
// extrapolates from a recent reading instead, and asks the system whenever it has none.
class QuickClock {
 public:
  // Safe in a signal handler. It may step back by tens of nanoseconds when it is tuned.
  uint64_t now() const {
    const uint64_t version = version_.load(std::memory_order_acquire);
    const uint64_t elapsed = ticks() - start_ticks_.load(std::memory_order_acquire);
    const uint64_t time = start_ns_.load(std::memory_order_acquire) +
                          (elapsed * scale_.load(std::memory_order_acquire) >> scale_bits);
    const bool fresh = elapsed < valid_ticks_.load(std::memory_order_acquire);
    if (fresh && version % 2 == 0 && version == version_.load(std::memory_order_relaxed)) [[likely]]
      return time;
    return now_ns();
  }

  // Call it every few milliseconds, from any thread.
  void tune();

 private:
  static constexpr int scale_bits = 32;

  static uint64_t ticks() {
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return 0;
#endif
  }

  std::atomic<uint64_t> version_ = 0;  // odd while the rest changes
  std::atomic<uint64_t> start_ticks_ = 0;
  std::atomic<uint64_t> start_ns_ = 0;
  std::atomic<uint64_t> scale_ = 0;  // nanoseconds a tick, in fixed point
  std::atomic<uint64_t> valid_ticks_ = 0;
};

alignas(64) constinit inline QuickClock record_clock;

}  // namespace rankscope::recorder
