#include "viewer/model/causality.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

namespace rankscope::analysis {
namespace {

bool is_send(const Record& call) { return call.collective().kind() == trace::COLLECTIVE_KIND_SEND; }

bool is_receive(const Record& call) {
  return call.collective().kind() == trace::COLLECTIVE_KIND_RECEIVE;
}

// The call that a record ends, if it ends one that delivered something.
const Record* delivery_ended_by(const RankStep& rank_step, const Record& record) {
  if (!record.has_scope_end() && !record.has_completion()) return nullptr;
  const Record* call = rank_step.find(record.id());
  const bool delivers = call != nullptr && call->has_collective() && !is_send(*call) &&
                        rank_step.end_of(*call) == &record;
  return delivers ? call : nullptr;
}

}  // namespace

Causality::Causality(const Step& step) : step_(&step) {
  match_calls();
  number_exchanges();
  run_clocks();
  std::vector<std::pair<uint64_t, size_t>> latest_calls;
  for (const Exchange& exchange : exchanges_) {
    uint64_t latest = 0;
    for (const Event& call : exchange.calls) latest = std::max(latest, time_of(call));
    latest_calls.emplace_back(latest, latest_calls.size());
  }
  std::ranges::sort(latest_calls);
  std::vector<Exchange> unsorted = std::exchange(exchanges_, {});
  for (const auto& [time, index] : latest_calls) exchanges_.push_back(std::move(unsorted[index]));
  number_exchanges();
}

void Causality::match_calls() {
  std::map<CollectiveKey, size_t> known;
  for (const RankStep& rank_step : step_->rank_steps) {
    for (const Record& record : rank_step.records()) {
      const Event call{&rank_step, &record};
      const auto key = record.has_collective() ? key_of(call) : std::nullopt;
      if (!key) continue;
      const auto [entry, added] = known.try_emplace(*key, exchanges_.size());
      if (added) {
        Ranks members = members_of(call_of(call), rank_step.header());
        std::erase_if(members, [&](int64_t rank) { return step_->rank_step_of(rank) == nullptr; });
        exchanges_.push_back({std::move(members)});
      }
      exchanges_[entry->second].calls.push_back(call);
    }
  }
}

void Causality::number_exchanges() {
  exchange_numbers_.resize(step_->rank_steps.size());
  for (size_t t = 0; t < exchange_numbers_.size(); ++t)
    exchange_numbers_[t].resize(step_->rank_steps[t].records().size());
  for (size_t i = 0; i < exchanges_.size(); ++i) {
    for (const Event& call : exchanges_[i].calls)
      exchange_numbers_[step_->index_of(*call.rank_step)][call.index()] = i + 1;
  }
}

bool Causality::still_pairs_alike() const {
  std::vector<CollectiveKey> keys;
  for (const Exchange& exchange : exchanges_) {
    const auto differs = [sequence = exchange.collective().sequence()](const Event& call) {
      return call.collective().sequence() != sequence;
    };
    if (std::ranges::any_of(exchange.calls, differs)) return false;
    keys.push_back(*key_of(exchange.calls.front()));
  }
  std::ranges::sort(keys);
  return std::ranges::adjacent_find(keys) == keys.end();
}

// Lamport's clock. A rank passes the end of a collective only once the others have begun it.
void Causality::run_clocks() {
  const std::vector<RankStep>& rank_steps = step_->rank_steps;
  times_.resize(rank_steps.size());
  // Broadcasts can end before the last member begins, and mismatched calls can form a loop. Then
  // one rank is let through.
  const auto advance = [&](size_t t, bool force) {
    std::vector<uint64_t>& times = times_[t];
    const size_t before = times.size();
    while (times.size() < rank_steps[t].records().size()) {
      uint64_t time = times.empty() ? 0 : times.back();
      const Record* own = delivery_ended_by(rank_steps[t], rank_steps[t].records()[times.size()]);
      if (const Exchange* exchange =
              own == nullptr ? nullptr : exchange_of({&rank_steps[t], own})) {
        for (const Event& call : exchange->calls) {
          const std::vector<uint64_t>& theirs = times_[step_->index_of(*call.rank_step)];
          if (call.index() < theirs.size()) {
            time = std::max(time, theirs[call.index()]);
          } else if (!force || times.size() > before) {
            return times.size() > before;
          }
        }
      }
      times.push_back(time + 1);
    }
    return times.size() > before;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t t = 0; t < rank_steps.size(); ++t) moved = advance(t, false) || moved;
    for (size_t t = 0; t < rank_steps.size() && !moved; ++t) moved = advance(t, true);
  }
}

const Exchange* Causality::exchange_of(const Event& call) const {
  const uint32_t number = exchange_numbers_[step_->index_of(*call.rank_step)][call.index()];
  return number == 0 ? nullptr : &exchanges_[number - 1];
}

uint64_t Causality::time_of(const Event& event) const {
  return times_[step_->index_of(*event.rank_step)][event.index()];
}

std::vector<Event> Causality::spread_from(const std::vector<Event>& sources) const {
  std::vector<Event> contacts(step_->rank_steps.size());
  if (sources.empty()) return contacts;
  std::vector<size_t> affected_from(contacts.size(), std::numeric_limits<size_t>::max());
  for (const Event& source : sources) {
    size_t& from = affected_from[step_->index_of(*source.rank_step)];
    from = std::min(from, source.index());
  }
  for (const Exchange& exchange : exchanges_) {
    std::vector<Event> carriers;
    for (const Event& call : exchange.calls) {
      if (!is_receive(*call.record) &&
          affected_from[step_->index_of(*call.rank_step)] <= call.index()) {
        carriers.push_back(call);
      }
    }
    for (const Event& call : exchange.calls) {
      const auto is_other = [&](const Event& carrier) {
        return carrier.rank_step != call.rank_step;
      };
      if (std::ranges::none_of(carriers, is_other) || is_send(*call.record)) continue;
      // From the call's beginning, because its result is recorded before its end.
      const size_t t = step_->index_of(*call.rank_step);
      if (!contacts[t] || call.index() < contacts[t].index()) contacts[t] = call;
      affected_from[t] = std::min(affected_from[t], call.index());
    }
  }
  return contacts;
}

}  // namespace rankscope::analysis
