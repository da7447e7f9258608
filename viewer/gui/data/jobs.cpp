#include "viewer/gui/data/jobs.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace rankscope::gui {

struct Jobs::Pool {
  std::mutex mutex;
  std::function<void()> on_wake;
  std::vector<std::shared_ptr<Job>> running;

  std::condition_variable ended;
  std::atomic<uint64_t> events = 0;

  void wake(const std::shared_ptr<Job>& finished = nullptr) {
    const std::scoped_lock lock(mutex);
    ++events;
    std::erase(running, finished);
    ended.notify_all();
    if (on_wake) on_wake();
  }
};

Jobs::Jobs(std::function<void()> wake) : pool_(std::make_shared<Pool>()) {
  pool_->on_wake = std::move(wake);
}

// It waits only briefly: closing the window must not hang on a slow disk.
Jobs::~Jobs() {
  std::unique_lock lock(pool_->mutex);
  pool_->on_wake = nullptr;
  for (const auto& job : pool_->running) job->cancelled = true;
  pool_->ended.wait_for(lock, std::chrono::seconds(1), [&] { return pool_->running.empty(); });
}

// Each caller runs one job at a time, so threads are few, and a short job never queues behind a
// long one.
std::shared_ptr<Job> Jobs::start(std::function<void(Job&)> work) {
  auto job = std::make_shared<Job>();
  const std::scoped_lock lock(pool_->mutex);
  std::thread([pool = pool_, job, work = std::move(work)]() mutable {
    try {
      work(*job);
    } catch (const std::exception& error) {
      job->error = error.what();
    }
    work = nullptr;
    job->done = true;
    pool->wake(job);
  }).detach();
  ++pool_->events;
  pool_->running.push_back(job);
  return job;
}

bool Jobs::busy() const {
  const std::scoped_lock lock(pool_->mutex);
  return std::ranges::any_of(pool_->running, [](const auto& job) { return !job->cancelled; });
}

uint64_t Jobs::events() const { return pool_->events; }

std::function<void()> Jobs::waker() const {
  return [pool = pool_] { pool->wake(); };
}

}  // namespace rankscope::gui
