// Background work, so that no frame waits for the disk.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace rankscope::gui {

// Shared between a piece of work and the frame that waits for it.
struct Job {
  std::atomic<float> progress = -1;     // the work may set it, from 0 to 1
  std::atomic<bool> cancelled = false;  // long work should look, and return early
  std::atomic<bool> done = false;
  std::string error;  // what the work threw; read it only once `done`
};

class Jobs {
 public:
  // `wake` is called from a worker whenever a job ends.
  explicit Jobs(std::function<void()> wake);
  Jobs(const Jobs&) = delete;
  Jobs& operator=(const Jobs&) = delete;
  ~Jobs();

  // The work must own whatever it uses: it may outlive the pane that asked for it.
  std::shared_ptr<Job> start(std::function<void(Job&)> work);

  // Some work that was not cancelled is queued or running.
  [[nodiscard]] bool busy() const;

  // Rises whenever a job starts or ends, and with every wake.
  [[nodiscard]] uint64_t events() const;

  // Asks for a frame. Safe from any thread, even after this is gone.
  [[nodiscard]] std::function<void()> waker() const;

 private:
  struct Pool;
  std::shared_ptr<Pool> pool_;
};

// A value that is computed in the background whenever its key changes. One job runs at a time, so
// keys that come and go while it runs, as in scrubbing, cost nothing.
template <typename Value>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { reset(); }

  // Call it every frame. Null until the value for `key` is there, and if `work(Job&)` threw.
  template <typename Work>
  const Value* get(Jobs& jobs, const std::string& key, Work&& work) {
    if (job_ && job_->done) {
      error_ = job_->error;
      value_ = std::move(*slot_);
      job_.reset();
    }
    if (!job_ && key == key_) return value_.get();
    error_.clear();
    if (job_) return nullptr;
    key_ = key;
    slot_ = std::make_shared<std::shared_ptr<const Value>>();
    job_ = jobs.start([slot = slot_, work = std::forward<Work>(work)](Job& job) mutable {
      *slot = std::make_shared<const Value>(work(job));
    });
    return nullptr;
  }

  // The same, but a new key first cancels the work for the old one, and drops its value.
  template <typename Work>
  const Value* get_afresh(Jobs& jobs, const std::string& key, Work&& work) {
    if (key != key_) reset();
    return get(jobs, key, std::forward<Work>(work));
  }

  void reset() {
    if (job_) std::exchange(job_, nullptr)->cancelled = true;
    key_.reset();
    value_.reset();
  }

  // The latest value, for whichever key. Drawing it while the next loads avoids flicker.
  [[nodiscard]] const std::shared_ptr<const Value>& last() const { return value_; }
  [[nodiscard]] const std::string& error() const { return error_; }
  [[nodiscard]] float progress() const { return job_ ? job_->progress.load() : -1; }

 private:
  std::shared_ptr<Job> job_;
  std::shared_ptr<std::shared_ptr<const Value>> slot_;
  std::optional<std::string> key_;  // of the latest job
  std::shared_ptr<const Value> value_;
  std::string error_;
};

}  // namespace rankscope::gui
