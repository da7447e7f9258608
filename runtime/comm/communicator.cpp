#include "runtime/comm/communicator.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

namespace rankscope::runtime {

Communicator::Communicator(const Layout& layout, int rank, std::unique_ptr<Transport> transport,
                           const Recorder& recorder, double timeout_seconds, GiveUp give_up)
    : transport_(std::move(transport)),
      recorder_(recorder),
      timeout_seconds_(timeout_seconds),
      give_up_(std::move(give_up)) {
  for (size_t index = 0; index < group_count; ++index) {
    GroupState& group = groups_[index];
    group.members = layout.members(static_cast<Group>(index), rank);
    group.index = static_cast<int>(std::ranges::find(group.members, rank) - group.members.begin());
    group.sends.resize(group.members.size());
    group.receives.resize(group.members.size());
  }
}

Scope Communicator::begin(const CollectiveCall& call) {
  const Transfer& transfer = call.transfer;
  GroupState& group = groups_.at(static_cast<size_t>(transfer.group));
  auto record = sized<RankscopeCollective>();
  record.kind = static_cast<int32_t>(transfer.kind);
  record.group = name_of(transfer.group);
  if (transfer.peer < 0) {
    record.sequence = group.collectives++;
    record.peer = -1;
  } else {
    auto& counts = transfer.kind == TransferKind::send ? group.sends : group.receives;
    record.sequence = counts.at(transfer.peer)++;
    record.peer = group.members.at(transfer.peer);
  }
  record.dtype = static_cast<int32_t>(transfer.dtype);
  record.reduce_op = static_cast<int32_t>(transfer.reduce_op);
  record.send_count = transfer.send_count;
  record.receive_count = transfer.receive_count;
  if (!transfer.send_splits.empty()) record.send_splits = transfer.send_splits.data();
  if (!transfer.receive_splits.empty()) record.receive_splits = transfer.receive_splits.data();
  record.split_count = std::max(transfer.send_splits.size(), transfer.receive_splits.size());
  record.inputs = &call.input;
  record.input_count = 1;
  return {recorder_, call.where, record};
}

std::string Communicator::describe(const Transfer& transfer) const {
  if (transfer.peer >= 0) {
    return fmt::format("{} rank {}",
                       transfer.kind == TransferKind::send ? "a send to" : "a receive from",
                       members(transfer.group).at(transfer.peer));
  }
  // In the order of TransferKind, which counts from 1.
  constexpr std::array names = {"an all-reduce", "an all-gather", "a reduce-scatter",
                                "an all-to-all"};
  return fmt::format("{} over {}", names.at(static_cast<size_t>(transfer.kind) - 1),
                     name_of(transfer.group));
}

std::vector<Scope> Communicator::run(std::span<const CollectiveCall> calls) {
  std::vector<Scope> scopes;
  std::vector<Transfer> transfers;
  for (const CollectiveCall& call : calls) {
    scopes.push_back(begin(call));
    transfers.push_back(call.transfer);
  }
  std::vector<TransferResult> results(calls.size());
  transport_->run(transfers, timeout_seconds_, results);
  const auto failed = std::ranges::find_if(
      results, [](TransferResult result) { return result != TransferResult::done; });
  if (failed == results.end()) return scopes;

  const bool timed_out = *failed == TransferResult::timed_out;
  std::string reason = "was given up because another rank failed";
  if (timed_out) reason = fmt::format("timed out after {:g} s", timeout_seconds_);
  if (*failed == TransferResult::refused)
    reason = fmt::format("failed in {}, as when the ranks' sizes disagree", transport_->library());
  for (size_t i = 0; i < calls.size(); ++i) {
    if (results[i] == TransferResult::done) {
      scopes[i].end(RANKSCOPE_OUTCOME_DONE);
    } else {
      scopes[i].end(timed_out ? RANKSCOPE_OUTCOME_TIMED_OUT : RANKSCOPE_OUTCOME_FAILED,
                    reason.c_str());
    }
  }
  const CollectiveCall& call = calls[failed - results.begin()];
  give_up_(*failed, call.where, fmt::format("{} {}", describe(call.transfer), reason));
  std::abort();
}

}  // namespace rankscope::runtime
