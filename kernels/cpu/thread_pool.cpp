#include "kernels/cpu/thread_pool.h"

#include <chrono>

namespace rankscope::kernels::cpu {

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i)
    workers_.emplace_back(std::bind_front(&ThreadPool::serve, this));
}

void ThreadPool::run(int64_t tasks, const Task& task) {
  if (tasks <= 1 || workers_.empty()) {
    for (int64_t i = 0; i < tasks; ++i) task(i, 0);
    return;
  }
  task_ = &task;
  tasks_ = tasks;
  next_slot_ = 0;
  unfinished_ = tasks;
  {
    const std::lock_guard lock(mutex_);
    tickets_ = tasks;
  }
  wake_.notify_all();
  work();
  while (unfinished_ > 0) std::this_thread::yield();
}

// 0 if none is left.
int64_t ThreadPool::take_ticket() {
  int64_t ticket = tickets_;
  while (ticket > 0 && !tickets_.compare_exchange_weak(ticket, ticket - 1)) continue;
  return ticket;
}

void ThreadPool::work() {
  int64_t ticket = take_ticket();
  if (ticket == 0) return;
  const int slot = next_slot_++;
  int64_t finished = 0;
  for (; ticket > 0; ticket = take_ticket(), ++finished) (*task_)(tasks_ - ticket, slot);
  // Reporting only now keeps the next run from starting while this thread has a slot.
  unfinished_ -= finished;
}

void ThreadPool::serve(const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  while (true) {
    // The next kernel usually comes sooner than a sleeping thread could wake.
    const auto deadline = Clock::now() + std::chrono::microseconds(200);
    while (tickets_ == 0 && Clock::now() < deadline) std::this_thread::yield();
    if (tickets_ == 0) {
      std::unique_lock lock(mutex_);
      if (!wake_.wait(lock, stop, [this] { return tickets_ > 0; })) return;
    }
    work();
  }
}

}  // namespace rankscope::kernels::cpu
