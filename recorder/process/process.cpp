#include "recorder/process/process.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <exception>
#include <new>
#include <system_error>
#include <thread>
#include <utility>

#include "recorder/process/signals.h"
#include "recorder/storage/abi.h"

namespace rankscope::recorder {
namespace {

constexpr size_t max_recorders = 64;
// Handlers that we chain to run on it as well.
constexpr size_t signal_stack_bytes = size_t{256} << 10;

// Nothing here has a destructor, since threads may still record while the process exits.
constinit std::mutex enrolment_mutex;
constinit std::array<std::atomic<RingSet*>, max_recorders> enrolled{};
constinit std::atomic<int> handlers_at_work = 0;
constinit std::atomic<pid_t> enrolled_pid = 0;
constinit uint64_t last_serial = 0;
constinit pthread_key_t thread_key{};

// Without a stack of its own, a handler cannot report a stack overflow.
class SignalStack {
 public:
  SignalStack() {
    const stack_t stack{.ss_sp = memory_.data(), .ss_flags = 0, .ss_size = memory_.size()};
    sigaltstack(&stack, nullptr);
  }
  ~SignalStack() {
    stack_t stack{};
    if (sigaltstack(nullptr, &stack) != 0 || stack.ss_sp != memory_.data()) return;
    stack.ss_flags = SS_DISABLE;
    sigaltstack(&stack, nullptr);
  }

  static bool is_missing() {
    stack_t stack{};
    return sigaltstack(nullptr, &stack) == 0 && (stack.ss_flags & SS_DISABLE) != 0;
  }

 private:
  Mapping memory_{signal_stack_bytes};
};

// Lives under `thread_key`, from a thread's first call to its end.
struct Thread {
  pid_t id = thread_id();
  bool stack_checked = false;
  std::unique_ptr<SignalStack> signal_stack;
};

Thread& this_thread(bool needs_signal_stack) {
  auto* thread = static_cast<Thread*>(pthread_getspecific(thread_key));
  if (thread == nullptr) {
    auto made = std::make_unique<Thread>();
    if (pthread_setspecific(thread_key, made.get()) != 0) throw std::bad_alloc();
    thread = made.release();
  }
  if (needs_signal_stack && !std::exchange(thread->stack_checked, true) &&
      SignalStack::is_missing()) {
    thread->signal_stack = std::make_unique<SignalStack>();
  }
  return *thread;
}

void before_fork() { enrolment_mutex.lock(); }

void after_fork_in_parent() { enrolment_mutex.unlock(); }

void after_fork_in_child() {
  for (std::atomic<RingSet*>& slot : enrolled) {
    if (RingSet* rings = slot.exchange(nullptr)) rings->disown();
  }
  handlers_at_work = 0;
  remove_signal_handlers();
  if (auto* thread = static_cast<Thread*>(pthread_getspecific(thread_key))) {
    thread->id = thread_id();
  }
  enrolment_mutex.unlock();
}

}  // namespace

pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

Enrolment::Enrolment(RingSet& rings) : rings_(rings) {
  // Not under the mutex: fork holds the lock of its hooks while it waits for ours.
  static constinit std::once_flag hooks_added;
  std::call_once(hooks_added, [] {
    if (const int error = pthread_key_create(&thread_key, on_thread_end); error != 0) {
      throw std::system_error(error, std::generic_category(), "cannot create a thread key");
    }
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  });
  this_thread(rings.catches_signals());

  const std::scoped_lock lock(enrolment_mutex);
  const auto slot = std::ranges::find_if(enrolled, [](auto& each) { return each == nullptr; });
  require(slot != enrolled.end(), "this process already has 64 open recorders");
  serial_ = ++last_serial;
  enrolled_pid = getpid();
  slot->store(&rings);
  install_signal_handlers(rings.catches_signals());
}

Enrolment::~Enrolment() {
  const std::scoped_lock lock(enrolment_mutex);
  for (std::atomic<RingSet*>& slot : enrolled) {
    if (slot == &rings_) slot = nullptr;
  }
  if (std::ranges::all_of(enrolled, [](auto& each) { return each == nullptr; })) {
    remove_signal_handlers();
  }
  while (handlers_at_work != 0) std::this_thread::yield();
}

void Enrolment::renew_signal_guard() {
  const std::scoped_lock lock(enrolment_mutex);
  guard_rings();
}

ThreadRing* Enrolment::look_up_thread_ring() const {
  const int saved_errno = errno;
  ThreadRing* ring = nullptr;
  try {
    ring = rings_.acquire(this_thread(rings_.catches_signals()).id);
  } catch (const std::exception& error) {
    rings_.stop(error.what());
  }
  if (ring != nullptr) last_used = {serial_, ring};
  errno = saved_errno;
  return ring;
}

void Enrolment::on_thread_end(void* state) {
  const std::unique_ptr<Thread> thread(static_cast<Thread*>(state));
  last_used = {};
  const std::scoped_lock lock(enrolment_mutex);
  for (const std::atomic<RingSet*>& slot : enrolled) {
    if (const RingSet* rings = slot.load()) rings->release(thread->id);
  }
}

// The child of a vfork or a bare clone ran no fork hook, and must see no rings.
EnrolledRings::EnrolledRings() {
  if (enrolled_pid != getpid()) return;
  ++handlers_at_work;
  slots_ = enrolled;
}

EnrolledRings::~EnrolledRings() {
  if (!slots_.empty()) --handlers_at_work;
}

}  // namespace rankscope::recorder
