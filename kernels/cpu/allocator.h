#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>

namespace rankscope::kernels::cpu {

// Keeps freed blocks for reuse, because the C library gives large ones back to the system and each
// step would then fault their pages in again. It holds at most about twice the peak.
class Allocator {
 public:
  ~Allocator() { trim_cache(0); }

  // Aligned to a cache line. Any thread may free it, while the allocator lives. Throws OutOfMemory.
  std::shared_ptr<std::byte> allocate(size_t bytes);

  [[nodiscard]] size_t live_bytes() const;
  [[nodiscard]] size_t peak_bytes() const;

 private:
  std::byte* obtain(size_t capacity);
  void trim_cache(size_t limit);

  mutable std::mutex mutex_;
  std::multimap<size_t, std::byte*> cache_;  // by capacity
  size_t cached_bytes_ = 0;
  size_t live_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace rankscope::kernels::cpu
