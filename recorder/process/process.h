// What all recorders of a process share: the hooks for ending threads, for fork and for signals.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <span>

#include "recorder/storage/ring_set.h"

namespace rankscope::recorder {

// Keeps a set of rings known to the hooks.
class Enrolment {
 public:
  // Throws Failure if too many recorders are open.
  explicit Enrolment(RingSet& rings);
  Enrolment(const Enrolment&) = delete;
  Enrolment& operator=(const Enrolment&) = delete;
  ~Enrolment();

  // For handlers that the job has installed since. See `guard_rings`.
  static void renew_signal_guard();

  // The calling thread's ring, or nullptr if it can have none.
  [[nodiscard]] ThreadRing* thread_ring() const {
    const LastUsed& last = last_used;
    return last.serial == serial_ ? last.ring : look_up_thread_ring();
  }

 private:
  // By serial and not by address, since a new recorder may lie where a closed one did.
  struct LastUsed {
    uint64_t serial;
    ThreadRing* ring;
  };
  static constinit inline thread_local LastUsed
      last_used{};  // NOLINT(readability-identifier-naming)

  static void on_thread_end(void* state);
  [[nodiscard]] ThreadRing* look_up_thread_ring() const;

  RingSet& rings_;
  uint64_t serial_;
};

// Lets a signal handler use the enrolled rings: none is freed while one of these exists.
class EnrolledRings {
 public:
  EnrolledRings();
  EnrolledRings(const EnrolledRings&) = delete;
  EnrolledRings& operator=(const EnrolledRings&) = delete;
  ~EnrolledRings();

  template <typename Visit>
  void for_each(const Visit& visit) const {
    for (const std::atomic<RingSet*>& slot : slots_) {
      if (RingSet* rings = slot.load()) visit(*rings);
    }
  }

 private:
  std::span<const std::atomic<RingSet*>> slots_;
};

pid_t thread_id();

}  // namespace rankscope::recorder
