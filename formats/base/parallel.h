// Spreads independent pieces of work over the cores.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace rankscope {

// Calls `work(i)` for each i below `count`, and returns when all are done. Of several exceptions,
// that of the lowest i is thrown, as a plain loop would. Pass `worth_threads = false` for work that
// takes less than a millisecond in all, and `least_threads` for work that mostly waits.
template <typename Work>
void parallel_for(size_t count, const Work& work, bool worth_threads = true,
                  size_t least_threads = 1) {
  // More would only contend for the disk and the allocator, and crowd a shared login node.
  constexpr size_t most_threads = 32;
  static const size_t cores = std::min<size_t>(std::thread::hardware_concurrency(), most_threads);
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  size_t failed_at = count;
  std::exception_ptr failure;
  const auto run = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        work(i);
      } catch (...) {
        const std::scoped_lock lock(mutex);
        if (i < failed_at) failure = std::current_exception();
        failed_at = std::min(failed_at, i);
        next = count;
      }
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (worth_threads && helpers.size() + 1 < std::min(std::max(cores, least_threads), count)) {
      try {
        helpers.emplace_back(run);
      } catch (const std::system_error&) {
        break;  // At the limit on threads, those that there are do the work.
      }
    }
    run();
  }
  if (failure) std::rethrow_exception(failure);
}

// Calls `work()` and waits for it, with a lower claim on the cores than the caller has. Threads
// that it starts inherit that.
template <typename Work>
void in_background(const Work& work) {
  // Linux gives each thread its own priority, and lets none raise it again.
  std::async(std::launch::async, [&] {
    constexpr int niceness = 8;
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + niceness);
    work();
  }).get();
}

}  // namespace rankscope
