// Opens traces in the background, and reads them again while they grow.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "viewer/gui/data/jobs.h"
#include "viewer/gui/data/session.h"

namespace rankscope::gui {

class Loader {
 public:
  explicit Loader(Jobs& jobs) : jobs_(&jobs) {}
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader() { cancel(); }

  // What is open stays until the new trace has been read, and for good if it cannot be.
  void open(const Request& request);
  void reload();
  void cancel();
  void set_following(bool following);

  // Takes in what the background work has produced. Call it once a frame.
  void poll();

  [[nodiscard]] const std::shared_ptr<const Session>& session() const { return session_; }
  // Rises when `session` turns to another request.
  [[nodiscard]] uint64_t openings() const { return openings_; }
  // "Reading NAME" or "Examining NAME". Empty while idle, and while merely following.
  [[nodiscard]] std::string activity() const;
  [[nodiscard]] float progress() const { return job_ ? job_->progress.load() : -1; }
  [[nodiscard]] bool working() const { return job_ != nullptr; }
  [[nodiscard]] bool following() const { return following_; }
  [[nodiscard]] const std::string& error() const { return error_; }
  void dismiss_error() { error_.clear(); }

 private:
  enum class Purpose { open, reload, follow };
  struct Mailbox;

  void start(const Request& request, Purpose purpose);
  void watch();

  Jobs* jobs_;
  std::shared_ptr<const Session> session_;
  uint64_t openings_ = 0;
  uint64_t generation_ = 0;
  std::string error_;
  bool following_ = true;

  std::shared_ptr<Job> job_;
  std::shared_ptr<Mailbox> mailbox_;
  Purpose purpose_ = Purpose::open;
  std::string name_;
  bool delivered_ = false;
  std::chrono::steady_clock::time_point started_;

  std::shared_ptr<std::atomic<bool>> changed_;  // set by the thread that watches the trace
  uint64_t signature_ = 0;
  std::chrono::steady_clock::duration took_{};
};

}  // namespace rankscope::gui
