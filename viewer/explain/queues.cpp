#include "viewer/explain/queues.h"

#include <algorithm>

#include "formats/trace/origin.h"

namespace rankscope::analysis {
namespace {

// A broadcast's root can complete a few calls before the others make them.
constexpr uint64_t most_buffered_calls = 16;

bool is_completed(const Event& call) {
  const Record* end = call.rank_step->end_of(*call.record);
  return end != nullptr && end->has_completion();
}

Queues::Key key_of(const Event& event) {
  const trace::Collective& call = event.record->collective();
  std::pair<int64_t, int64_t> ends{-1, -1};
  if (has_two_ends(call)) ends = {event.rank(), call.peer()};
  if (call.kind() == trace::COLLECTIVE_KIND_RECEIVE) std::swap(ends.first, ends.second);
  return {call.group(), call.sequence(), ends.first, ends.second};
}

}  // namespace

bool needs_every_member(trace::CollectiveKind kind) {
  return kind == trace::COLLECTIVE_KIND_ALL_REDUCE || kind == trace::COLLECTIVE_KIND_ALL_GATHER ||
         kind == trace::COLLECTIVE_KIND_REDUCE_SCATTER || kind == trace::COLLECTIVE_KIND_BARRIER;
}

Queues::Queues(const Run& run) : step_(load_step(run, -1)) {
  for (const RankStep& rank_step : step_.rank_steps) add(rank_step);
  for (auto& [key, meeting] : meetings_) {
    if (meeting.open) find_members(meeting);
  }
  for (const RankStep& rank_step : step_.rank_steps) {
    Queue& queue = queues_[rank_step.rank()];
    for (const Record& record : rank_step.records()) {
      if (!record.has_collective()) continue;
      const Event event{&rank_step, &record};
      queue.unconfirmed = {};
      if (is_completed(event)) continue;
      const QueuedCall call{event, &meetings_.at(key_of(event)), !rank_step.outcome_of(record)};
      if (call.pending || (!call.meeting->absent.empty() && !has_two_ends(record.collective()))) {
        queue.waits.push_back(call);
      } else {
        queue.unconfirmed = call;
      }
    }
  }
  find_early_dumps();
}

void Queues::add(const RankStep& rank_step) {
  for (const Record& record : rank_step.records()) {
    if (record.metric().name() == trace::last_called_metric) {
      Position& position = positions_[record.site()][rank_step.rank()];
      const double last = record.metric().value();
      if (last >= 0 && last < 0x1p63)
        position.called = std::max(position.called, static_cast<uint64_t>(last));
    }
    if (!record.has_collective()) continue;
    const Event event{&rank_step, &record};
    const trace::Collective& call = record.collective();
    Meeting& meeting = meetings_[key_of(event)];
    meeting.calls.push_back(event);
    meeting.open = meeting.open || !is_completed(event);
    if (has_two_ends(call) || find_group(rank_step.header(), call.group()) == nullptr) continue;
    Position& position = positions_[call.group()][rank_step.rank()];
    position.called = std::max<uint64_t>(position.called, call.sequence());
    if (is_completed(event)) {
      position.first_open.reset();
      if (needs_every_member(call.kind())) position.joined = call.sequence();
    } else if (!position.first_open) {
      position.first_open = call.sequence();
    }
  }
}

void Queues::find_members(Meeting& meeting) {
  const Event& first = meeting.calls.front();
  const trace::Collective& call = meeting.collective();
  meeting.members = ranks_of(meeting.calls);
  const Ranks callers = meeting.members;
  if (has_two_ends(call)) {
    if (call.peer() >= 0) add_rank(meeting.members, call.peer());
  } else if (const trace::Group* group = find_group(first.rank_step->header(), call.group())) {
    for (const uint32_t rank : group->ranks()) add_rank(meeting.members, rank);
  }
  const std::map<int64_t, Position>& positions = positions_[call.group()];
  for (const int64_t rank : meeting.members) {
    const auto known = positions.find(rank);
    const bool counts = known != positions.end() && !has_two_ends(call);
    if (step_.rank_step_of(rank) == nullptr) {
      meeting.unknown.push_back(rank);
    } else if (counts && known->second.finished() >= call.sequence()) {
      meeting.finished.push_back(rank);
      meeting.left_behind = meeting.left_behind || known->second.finished() > call.sequence();
    } else if (!has_rank(callers, rank) && !(counts && known->second.called >= call.sequence())) {
      meeting.absent.push_back(rank);
    }
  }
}

void Queues::find_early_dumps() {
  for (const auto& [group, positions] : positions_) {
    uint64_t reached = 0;
    for (const auto& [rank, position] : positions) {
      const uint64_t finished = std::max(position.finished(), most_buffered_calls);
      reached = std::max({reached, position.joined, finished - most_buffered_calls});
    }
    for (const auto& [rank, position] : positions) {
      if (position.called < reached) add_rank(dumped_early_, rank);
    }
  }
}

}  // namespace rankscope::analysis
