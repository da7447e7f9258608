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

// A call on an undeclared group, as a batch of sends is, gets a key of its own.
CollectiveKey key_or_own(const Event& call) {
  return key_of(call).value_or(CollectiveKey{call.rank(), call.rank(), call.record->id()});
}

}  // namespace

Queues::Queues(const Run& run) : step_(load_step(run, -1)) {
  for (const RankStep& rank_step : step_.rank_steps) add(rank_step);
  for (auto& [key, exchange] : exchanges_) {
    if (exchange.open) find_members(exchange);
  }
  for (const RankStep& rank_step : step_.rank_steps) {
    Queue& queue = queues_[rank_step.rank()];
    for (const Record& record : rank_step.records()) {
      if (!record.has_collective()) continue;
      const Event event{&rank_step, &record};
      queue.unconfirmed = {};
      if (is_completed(event)) continue;
      const QueuedCall call{event, &exchanges_.at(key_or_own(event)),
                            !rank_step.outcome_of(record)};
      if (call.pending ||
          (!call.exchange->not_entered.empty() && !is_point_to_point(record.collective().kind()))) {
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
    DumpedExchange& exchange = exchanges_[key_or_own(event)];
    exchange.calls.push_back(event);
    exchange.open = exchange.open || !is_completed(event);
    if (is_point_to_point(call.kind()) || find_group(rank_step.header(), call.group()) == nullptr)
      continue;
    Position& position = positions_[call.group()][rank_step.rank()];
    position.called = std::max<uint64_t>(position.called, call.sequence());
    if (is_completed(event)) {
      position.first_open.reset();
      if (waits_for_everyone(event)) position.joined = call.sequence();
    } else if (!position.first_open) {
      position.first_open = call.sequence();
    }
  }
}

void Queues::find_members(DumpedExchange& exchange) {
  const Event& first = exchange.calls.front();
  const trace::Collective& call = exchange.collective();
  const Ranks callers = ranks_of(exchange.calls);
  exchange.members = members_of(call_of(first), first.header());
  const std::map<int64_t, Position>& positions = positions_[call.group()];
  for (const int64_t rank : exchange.members) {
    const auto known = positions.find(rank);
    const bool counts = known != positions.end() && !is_point_to_point(call.kind());
    if (step_.rank_step_of(rank) == nullptr) {
      exchange.without_dump.push_back(rank);
    } else if (counts && known->second.finished() >= call.sequence()) {
      exchange.finished.push_back(rank);
      exchange.left_behind = exchange.left_behind || known->second.finished() > call.sequence();
    } else if (!has_rank(callers, rank) && !(counts && known->second.called >= call.sequence())) {
      exchange.not_entered.push_back(rank);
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
