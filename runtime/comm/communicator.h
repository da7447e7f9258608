// The one path of every collective, send and receive: numbered, recorded, and bounded in time.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rankscope/rankscope.hpp"
#include "runtime/comm/transport.h"

namespace rankscope::runtime {

struct CollectiveCall {
  Transfer transfer;
  RankscopeWhere where{};
  RankscopeId input = 0;  // the tensor record of what is sent, if it has one
};

class Communicator {
 public:
  // Must not return. MPI may still write to the buffers of a call that was given up, so the stack
  // that owns them cannot be unwound.
  using GiveUp = std::function<void(TransferResult, const RankscopeWhere&, const std::string&)>;

  // `transport` may be null if every group has one rank.
  Communicator(const Layout& layout, int rank, std::unique_ptr<Transport> transport,
               const Recorder& recorder, double timeout_seconds, GiveUp give_up);

  [[nodiscard]] const std::vector<int>& members(Group group) const { return state(group).members; }
  [[nodiscard]] int size(Group group) const { return static_cast<int>(members(group).size()); }
  // This rank's place in the group.
  [[nodiscard]] int index(Group group) const { return state(group).index; }

  // Runs the calls together, on groups of more than one rank. Their scopes are still open, so that
  // what they produced can be recorded inside.
  std::vector<Scope> run(std::span<const CollectiveCall> calls);

 private:
  struct GroupState {
    std::vector<int> members;
    int index = 0;
    uint64_t collectives = 0;
    std::vector<uint64_t> sends;
    std::vector<uint64_t> receives;
  };

  [[nodiscard]] const GroupState& state(Group group) const {
    return groups_.at(static_cast<size_t>(group));
  }
  Scope begin(const CollectiveCall& call);
  [[nodiscard]] std::string describe(const Transfer& transfer) const;

  std::array<GroupState, group_count> groups_;
  std::unique_ptr<Transport> transport_;
  const Recorder& recorder_;
  double timeout_seconds_;
  GiveUp give_up_;
};

}  // namespace rankscope::runtime
