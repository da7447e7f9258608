#include "formats/base/parallel.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace rankscope {
namespace {

// More would only contend for the disk and the allocator, and crowd a shared login node.
constexpr size_t most_threads = 32;
constexpr size_t reading_threads = 16;

// oneTBB aborts if it cannot start a worker, as happens near a login node's limit on processes.
size_t affordable_threads() {
  const auto cores = static_cast<size_t>(tbb::info::default_concurrency());
  const size_t wanted = std::clamp(cores, reading_threads, most_threads);
  std::mutex gate;
  std::vector<std::jthread> trial;
  const std::scoped_lock closed(gate);
  try {
    while (trial.size() + 1 < wanted)
      trial.emplace_back([&] { const std::scoped_lock pass(gate); });
  } catch (const std::system_error&) {
    return 1 + trial.size() / 2;
  }
  return wanted;
}

void limit_threads() {
  // Never destroyed, since lifting the limit at exit would start workers.
  [[maybe_unused]] static const auto* const limit =
      new tbb::global_control(tbb::global_control::max_allowed_parallelism, affordable_threads());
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
  const size_t allowed =
      tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism);
  const size_t threads = std::clamp<size_t>(count, 1, std::min(allowed, reading_threads));
  tbb::task_arena(static_cast<int>(threads)).execute([&] { parallel_for(count, work); });
}

void in_background(const std::function<void()>& work) {
  limit_threads();
  tbb::task_arena(tbb::task_arena::automatic, 1, tbb::task_arena::priority::low).execute(work);
}

}  // namespace rankscope
