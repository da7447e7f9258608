// What follows from one rank's call: the collective that it is part of, what the members must agree
// on, and whom it waits for. The same rules serve traces, Flight Recorder dumps and logs.
#pragma once

#include <optional>
#include <string_view>

#include "formats/trace/trace.pb.h"
#include "viewer/findings/report.h"

namespace rankscope::analysis {

// The recorder sees a call's arguments. PyTorch's own bookkeeping, in dumps and logs, has no
// splits, does not pair sends with receives, and may list a placeholder where a member has no
// tensor.
enum class CallSource : uint8_t { recorder, pytorch };

// The fields are those of `trace::Collective`.
struct CollectiveCall {
  int64_t rank = 0;
  trace::CollectiveKind kind = trace::COLLECTIVE_KIND_OTHER;
  std::string_view group;
  uint64_t sequence = 0;
  int64_t peer = -1;
  trace::DType dtype = trace::DTYPE_UNKNOWN;
  uint64_t send_count = 0;
  uint64_t receive_count = 0;
  bool has_empty_split = false;  // some member sends nothing to this one
  CallSource source = CallSource::recorder;
};

// From `nccl:_all_gather_base`, `ALLREDUCE` or `ncclKernel_AllReduce_RING_LL_Sum_float`.
trace::CollectiveKind collective_named(std::string_view name);

constexpr bool is_point_to_point(trace::CollectiveKind kind) {
  return kind == trace::COLLECTIVE_KIND_SEND || kind == trace::COLLECTIVE_KIND_RECEIVE;
}

// Null if the process declared no such group.
const trace::Group* find_group(const trace::Header& header, std::string_view name);

// Equal for the calls of one collective, and for a send and its receive.
struct CollectiveKey {
  // The sender; or the group's first member, which tells apart groups of one name.
  int64_t first = 0;
  std::optional<int64_t> receiver;
  uint64_t sequence = 0;
  std::string_view group;
  auto operator<=>(const CollectiveKey&) const = default;
};

// `header` is the caller's. Empty if it does not declare the group: that call matches no other.
inline std::optional<CollectiveKey> key_of(const CollectiveCall& call,
                                           const trace::Header& header) {
  if (call.kind == trace::COLLECTIVE_KIND_SEND)
    return CollectiveKey{call.rank, call.peer, call.sequence, call.group};
  if (call.kind == trace::COLLECTIVE_KIND_RECEIVE)
    return CollectiveKey{call.peer, call.rank, call.sequence, call.group};
  const trace::Group* group = find_group(header, call.group);
  if (group == nullptr || group->ranks().empty()) return std::nullopt;
  return CollectiveKey{group->ranks(0), std::nullopt, call.sequence, call.group};
}

// The caller, and the ranks that must make a call with the same key.
Ranks members_of(const CollectiveCall& call, const trace::Header& header);

// What the members must agree on. A part in which they may differ is left zero.
struct Signature {
  trace::CollectiveKind kind = trace::COLLECTIVE_KIND_OTHER;
  trace::DType dtype = trace::DTYPE_UNKNOWN;
  uint64_t count = 0;
  auto operator<=>(const Signature&) const = default;
};

Signature signature_of(const CollectiveCall& call);

// The members that must have begun before a call can end. A library may wait for more of them.
enum class WaitsFor : uint8_t { nobody, peer, everyone };

constexpr WaitsFor waits_for(const CollectiveCall& call) {
  const bool is_root = call.rank == call.peer;
  // A library may skip a member that has nothing for this one.
  const bool hears_all = (call.send_count | call.receive_count) != 0 && !call.has_empty_split;
  switch (call.kind) {
    case trace::COLLECTIVE_KIND_BARRIER:
      return WaitsFor::everyone;
    case trace::COLLECTIVE_KIND_ALL_REDUCE:
    case trace::COLLECTIVE_KIND_ALL_GATHER:
    case trace::COLLECTIVE_KIND_REDUCE_SCATTER:
      return hears_all ? WaitsFor::everyone : WaitsFor::nobody;
    case trace::COLLECTIVE_KIND_ALL_TO_ALL:
      return hears_all && call.source == CallSource::recorder ? WaitsFor::everyone
                                                              : WaitsFor::nobody;
    case trace::COLLECTIVE_KIND_REDUCE:
    case trace::COLLECTIVE_KIND_GATHER:
      return is_root ? WaitsFor::everyone : WaitsFor::nobody;
    case trace::COLLECTIVE_KIND_RECEIVE:
    case trace::COLLECTIVE_KIND_BROADCAST:
    case trace::COLLECTIVE_KIND_SCATTER:
      return is_root ? WaitsFor::nobody : WaitsFor::peer;
    default:
      return WaitsFor::nobody;
  }
}

// Whether a call with this peer cannot end before `member` has begun.
constexpr bool waits_for_member(WaitsFor whom, int64_t peer, int64_t member) {
  return whom == WaitsFor::everyone || (whom == WaitsFor::peer && member == peer);
}

}  // namespace rankscope::analysis
