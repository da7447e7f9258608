#include "formats/base/parallel.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <atomic>
#include <exception>
#include <mutex>

namespace rankscope {
namespace {

// More would only contend for the disk and the allocator, and crowd a shared login node.
constexpr int most_threads = 32;
constexpr int reading_threads = 16;

void limit_threads() {
  static const tbb::global_control limit(tbb::global_control::max_allowed_parallelism,
                                         most_threads);
}

}  // namespace

void parallel_for(size_t count, const std::function<void(size_t)>& work) {
  if (count == 1) return work(0);
  limit_threads();
  std::mutex mutex;
  std::atomic<size_t> failed_at = count;
  std::exception_ptr failure;
  // Isolated, so that a thread that waits here runs no outer task that may want a lock it holds.
  tbb::this_task_arena::isolate([&] {
    tbb::parallel_for(size_t{0}, count, [&](size_t i) {
      if (i > failed_at) return;
      try {
        work(i);
      } catch (...) {
        const std::scoped_lock lock(mutex);
        if (i > failed_at) return;
        failure = std::current_exception();
        failed_at = i;
      }
    });
  });
  if (failure) std::rethrow_exception(failure);
}

void parallel_for_reads(size_t count, const std::function<void(size_t)>& work) {
  limit_threads();
  tbb::task_arena(reading_threads).execute([&] { parallel_for(count, work); });
}

void in_background(const std::function<void()>& work) {
  limit_threads();
  tbb::task_arena(tbb::task_arena::automatic, 1, tbb::task_arena::priority::low).execute(work);
}

}  // namespace rankscope
