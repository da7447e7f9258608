#include "kernels/cpu/allocator.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "kernels/core/error.h"

namespace rankscope::kernels::cpu {
namespace {

constexpr size_t cache_line = 64;
constexpr size_t huge_page = size_t{2} << 20;
constexpr size_t always_cached = size_t{16} << 20;

// Eight sizes between powers of two, so that tensors whose rows vary by step share blocks.
size_t capacity_for(size_t bytes) {
  const size_t step = std::max(cache_line, std::bit_floor(bytes) / 8);
  return (bytes + step - 1) / step * step;
}

std::byte* from_system(size_t capacity) {
  void* block = nullptr;
  const bool huge = capacity >= huge_page;
  if (posix_memalign(&block, huge ? huge_page : cache_line, capacity) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  if (huge) madvise(block, capacity, MADV_HUGEPAGE);
#endif
  return static_cast<std::byte*>(block);
}

}  // namespace

std::shared_ptr<std::byte> Allocator::allocate(size_t bytes) {
  size_t capacity = capacity_for(bytes);
  std::byte* block = nullptr;
  {
    const std::lock_guard lock(mutex_);
    const auto fit = cache_.lower_bound(capacity);
    if (fit != cache_.end() && fit->first <= capacity + capacity / 4) {
      capacity = fit->first;
      block = fit->second;
      cached_bytes_ -= capacity;
      cache_.erase(fit);
    } else {
      block = obtain(capacity);
    }
    if (block == nullptr) {
      throw OutOfMemory(
          fmt::format("out of memory: cannot allocate {} bytes on the CPU, with {} in use", bytes,
                      live_bytes_));
    }
    live_bytes_ += bytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  }
  return {block, [this, bytes, capacity](std::byte* freed) {
            const std::lock_guard lock(mutex_);
            live_bytes_ -= bytes;
            cached_bytes_ += capacity;
            // Among equal sizes, the block freed last is reused first: it may still be in cache.
            cache_.emplace_hint(cache_.lower_bound(capacity), capacity, freed);
          }};
}

size_t Allocator::live_bytes() const {
  const std::lock_guard lock(mutex_);
  return live_bytes_;
}

size_t Allocator::peak_bytes() const {
  const std::lock_guard lock(mutex_);
  return peak_bytes_;
}

std::byte* Allocator::obtain(size_t capacity) {
  trim_cache(always_cached + 2 * peak_bytes_ - live_bytes_);
  if (std::byte* block = from_system(capacity)) return block;
  trim_cache(0);
  return from_system(capacity);
}

void Allocator::trim_cache(size_t limit) {
  while (cached_bytes_ > limit) {
    const auto largest = std::prev(cache_.end());
    cached_bytes_ -= largest->first;
    std::free(largest->second);
    cache_.erase(largest);
  }
}

}  // namespace rankscope::kernels::cpu
