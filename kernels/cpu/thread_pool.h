#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace rankscope::kernels::cpu {

// Runs numbered tasks, in order of starting. The caller works too, and never waits for a thread
// that has no task, which matters when ranks outnumber cores.
class ThreadPool {
 public:
  // Must not throw. `slot` is below min(threads, tasks), and no two running tasks share it.
  using Task = std::function<void(int64_t index, int slot)>;

  explicit ThreadPool(int threads);

  [[nodiscard]] int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Returns when all tasks have.
  void run(int64_t tasks, const Task& task);

 private:
  int64_t take_ticket();
  void work();
  void serve(const std::stop_token& stop);

  // A thread reads these two only while it holds a ticket, so while run() cannot return.
  const Task* task_ = nullptr;
  int64_t tasks_ = 0;

  std::atomic<int64_t> tickets_ = 0;
  std::atomic<int64_t> unfinished_ = 0;
  std::atomic<int> next_slot_ = 0;

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<std::jthread> workers_;  // last, so that they end before the rest
};

}  // namespace rankscope::kernels::cpu
