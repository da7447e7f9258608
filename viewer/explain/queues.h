// Each rank's queue of collectives at one moment, as Flight Recorder dumps show it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "viewer/model/causality.h"

namespace rankscope::analysis {

struct DumpedExchange : Exchange {
  // Some member's call is not known to have completed. Only then are the members and these set.
  bool open = false;
  Ranks not_entered;
  Ranks without_dump;
  Ranks finished;
  // Some member has completed a later call of the group too.
  bool left_behind = false;
};

struct QueuedCall {
  Event event;
  const DumpedExchange* exchange = nullptr;
  // Otherwise it is over, and the dump does not say whether it failed.
  bool pending = false;
};

struct Queue {
  // In order: pending calls, and those that cannot have succeeded since a member never came.
  std::vector<QueuedCall> waits;
  // Its last call, if that is over and may have failed.
  QueuedCall unconfirmed;
};

class Queues {
 public:
  explicit Queues(const Run& run);
  // The members point into each other.
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  ~Queues() = default;

  [[nodiscard]] const std::map<CollectiveKey, DumpedExchange>& exchanges() const {
    return exchanges_;
  }
  [[nodiscard]] const std::map<int64_t, Queue>& by_rank() const { return queues_; }
  // Others completed calls with these ranks that their own dumps do not have yet.
  [[nodiscard]] const Ranks& dumped_early() const { return dumped_early_; }

 private:
  // Sequence numbers of one rank in one group.
  struct Position {
    uint64_t called = 0;
    uint64_t joined = 0;  // the last completed call that needs every member
    // The first call, after the last completed one, that is not known to be complete.
    std::optional<uint64_t> first_open;

    [[nodiscard]] uint64_t finished() const {
      return first_open ? std::max<uint64_t>(*first_open, 1) - 1 : called;
    }
  };

  void add(const RankStep& rank_step);
  void find_members(DumpedExchange& exchange);
  void find_early_dumps();

  Step step_;
  std::map<CollectiveKey, DumpedExchange> exchanges_;
  std::map<std::string, std::map<int64_t, Position>> positions_;
  std::map<int64_t, Queue> queues_;
  Ranks dumped_early_;
};

inline bool waits_for_everyone(const Event& call) {
  return waits_for(call_of(call, CallSource::pytorch)) == WaitsFor::everyone;
}

}  // namespace rankscope::analysis
