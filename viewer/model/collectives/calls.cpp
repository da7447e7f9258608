#include "viewer/model/collectives/calls.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>

namespace rankscope::analysis {

using namespace trace;

CollectiveKind collective_named(std::string_view name) {
  // A name that contains another comes before it.
  static constexpr std::pair<std::string_view, CollectiveKind> kinds[] = {
      {"barrier", COLLECTIVE_KIND_BARRIER},
      {"allreduce", COLLECTIVE_KIND_ALL_REDUCE},
      {"allgather", COLLECTIVE_KIND_ALL_GATHER},
      {"reducescatter", COLLECTIVE_KIND_REDUCE_SCATTER},
      {"alltoall", COLLECTIVE_KIND_ALL_TO_ALL},
      {"broadcast", COLLECTIVE_KIND_BROADCAST},
      {"reduce", COLLECTIVE_KIND_REDUCE},
      {"gather", COLLECTIVE_KIND_GATHER},
      {"scatter", COLLECTIVE_KIND_SCATTER},
      {"sendrecv", COLLECTIVE_KIND_OTHER},
      {"send", COLLECTIVE_KIND_SEND},
      {"recv", COLLECTIVE_KIND_RECEIVE}};
  std::string plain = absl::AsciiStrToLower(name);
  std::erase(plain, '_');
  for (const auto& [word, kind] : kinds) {
    if (absl::StrContains(plain, word)) return kind;
  }
  return COLLECTIVE_KIND_OTHER;
}

const Group* find_group(const Header& header, std::string_view name) {
  const auto group = std::ranges::find(header.groups(), name, &Group::name);
  return group == header.groups().end() ? nullptr : &*group;
}

Ranks members_of(const CollectiveCall& call, const Header& header) {
  Ranks members{call.rank};
  if (is_point_to_point(call.kind)) {
    if (call.peer >= 0) add_rank(members, call.peer);
  } else if (const Group* group = find_group(header, call.group)) {
    for (const uint32_t rank : group->ranks()) add_rank(members, rank);
  }
  return members;
}

Signature signature_of(const CollectiveCall& call) {
  const bool recorded = call.source == CallSource::recorder;
  switch (call.kind) {
    case COLLECTIVE_KIND_ALL_REDUCE:
    case COLLECTIVE_KIND_REDUCE:
    case COLLECTIVE_KIND_REDUCE_SCATTER:
      return {call.kind, call.dtype, call.send_count};
    case COLLECTIVE_KIND_ALL_GATHER:
      return {call.kind, call.dtype, call.receive_count};
    case COLLECTIVE_KIND_BROADCAST:
      return {call.kind, call.dtype, std::max(call.send_count, call.receive_count)};
    case COLLECTIVE_KIND_ALL_TO_ALL:
      return {call.kind, call.dtype};
    case COLLECTIVE_KIND_SEND:
    case COLLECTIVE_KIND_RECEIVE:
      if (!recorded) return {COLLECTIVE_KIND_SEND};
      return {COLLECTIVE_KIND_SEND, call.dtype,
              call.kind == COLLECTIVE_KIND_SEND ? call.send_count : call.receive_count};
    default:
      return {call.kind, recorded ? call.dtype : DTYPE_UNKNOWN};
  }
}

}  // namespace rankscope::analysis
