#include "viewer/gui/data/loader.h"

#include <algorithm>
#include <mutex>
#include <thread>

#include "viewer/gui/data/opening.h"

namespace rankscope::gui {

using Clock = std::chrono::steady_clock;

struct Loader::Mailbox {
  std::mutex mutex;
  std::shared_ptr<const Session> session;
  std::atomic<uint64_t> signature = 0;
};

void Loader::open(const Request& request) { start(request, Purpose::open); }

void Loader::reload() {
  if (session_) start(session_->request, Purpose::reload);
}

void Loader::cancel() {
  if (job_) job_->cancelled = true;
  job_.reset();
  mailbox_.reset();
  changed_.reset();
}

void Loader::set_following(bool following) {
  following_ = following;
  if (!job_) watch();
}

void Loader::start(const Request& request, Purpose purpose) {
  cancel();
  if (purpose != Purpose::follow) error_.clear();
  purpose_ = purpose;
  name_ = (request.a / "").parent_path().filename().string();
  delivered_ = false;
  started_ = Clock::now();
  mailbox_ = std::make_shared<Mailbox>();
  job_ = jobs_->start([request, purpose, generation = ++generation_, mailbox = mailbox_,
                       wake = jobs_->waker()](Job& job) {
    const Request tidy = tidied(request);
    mailbox->signature = signature_of(tidy);
    Session session = read_session(tidy);
    session.generation = generation;
    const std::function<void()> post = [&] {
      auto copy = std::make_shared<const Session>(session);
      {
        const std::scoped_lock lock(mailbox->mutex);
        mailbox->session = std::move(copy);
      }
      wake();
    };
    // A trace that is already on screen keeps its findings until the new ones are there.
    examine(session, job, purpose == Purpose::open ? post : nullptr);
    post();
  });
}

void Loader::poll() {
  if (changed_ && *changed_) start(session_->request, Purpose::follow);
  if (!job_) return;
  const bool done = job_->done;
  {
    const std::scoped_lock lock(mailbox_->mutex);
    if (mailbox_->session) {
      session_ = std::move(mailbox_->session);
      if (!std::exchange(delivered_, true) && purpose_ == Purpose::open) ++openings_;
    }
  }
  if (!done) return;
  error_ = job_->error;
  if (delivered_ || purpose_ != Purpose::open) signature_ = mailbox_->signature;
  took_ = Clock::now() - started_;
  cancel();
  watch();
}

// The thread ends once nobody else holds its flag.
void Loader::watch() {
  changed_.reset();
  if (!following_ || !session_ || (session_->a.closed && session_->b.closed)) return;
  changed_ = std::make_shared<std::atomic<bool>>(false);
  // A job that hangs writes nothing, and yet its diagnosis changes with time.
  const bool alive = error_.empty() && (session_->a.alive || session_->b.alive);
  // Following takes at most a third of one core.
  const Clock::duration pause = std::max<Clock::duration>(std::chrono::seconds(1), 2 * took_);
  std::thread([weak = std::weak_ptr(changed_), request = session_->request, signature = signature_,
               alive, pause, wake = jobs_->waker()] {
    std::this_thread::sleep_for(pause);
    for (int looks = 0; !weak.expired(); ++looks) {
      if (signature_of(request) != signature || (alive && looks >= 3)) {
        if (const auto changed = weak.lock()) *changed = true;
        wake();
        return;
      }
      std::this_thread::sleep_for(std::chrono::seconds(1));
    }
  }).detach();
}

std::string Loader::activity() const {
  if (!job_ || purpose_ == Purpose::follow) return {};
  if (!delivered_) return "Reading " + name_;
  return session_->compares() ? "Comparing" : "Examining every step";
}

}  // namespace rankscope::gui
