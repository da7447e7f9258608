#include "viewer/analysis/causality.h"

#include <algorithm>
#include <limits>
#include <tuple>

namespace rankscope::analysis {
namespace {

bool is_send(const Record& call) { return call.collective().kind() == trace::COLLECTIVE_KIND_SEND; }

bool is_receive(const Record& call) {
  return call.collective().kind() == trace::COLLECTIVE_KIND_RECEIVE;
}

// The call that a record ends, if it ends one that delivered something.
const Record* delivery_ended_by(const Timeline& timeline, const Record& record) {
  if (!record.has_scope_end() && !record.has_completion()) return nullptr;
  const Record* call = timeline.find(record.id());
  const bool delivers = call != nullptr && call->has_collective() && !is_send(*call) &&
                        timeline.end_of(*call) == &record;
  return delivers ? call : nullptr;
}

}  // namespace

Causality::Causality(const Step& step) : step_(&step) {
  match_calls();
  run_clocks();
  const auto latest_call = [&](const Exchange& exchange) {
    uint64_t latest = 0;
    for (const Event& call : exchange.calls) latest = std::max(latest, time_of(call));
    return latest;
  };
  std::ranges::stable_sort(exchanges_, {}, latest_call);
  for (size_t i = 0; i < exchanges_.size(); ++i) {
    for (const Event& call : exchanges_[i].calls) exchange_index_[call.record] = i;
  }
}

void Causality::match_calls() {
  // Group name; then its first member and -1, or sender and receiver; then the sequence number.
  std::map<std::tuple<std::string, int64_t, int64_t, uint64_t>, size_t> known;
  for (const Timeline& timeline : step_->timelines) {
    for (const Record& record : timeline.records()) {
      if (!record.has_collective()) continue;
      const trace::Collective& call = record.collective();
      const trace::Group* group = find_group(timeline.header(), call.group());
      std::pair<int64_t, int64_t> ends{timeline.rank(), call.peer()};
      if (is_receive(record)) {
        std::swap(ends.first, ends.second);
      } else if (!is_send(record)) {
        if (group == nullptr || group->ranks().empty()) continue;
        ends = {group->ranks(0), -1};
      }
      const auto [entry, added] = known.try_emplace(
          {call.group(), ends.first, ends.second, call.sequence()}, exchanges_.size());
      if (added) {
        Ranks members{ends.first, ends.second};
        if (ends.second < 0 && group != nullptr) {
          members.assign(group->ranks().begin(), group->ranks().end());
        }
        std::ranges::sort(members);
        std::erase_if(members, [&](int64_t rank) { return step_->timeline_of(rank) == nullptr; });
        exchanges_.push_back({std::move(members)});
      }
      exchanges_[entry->second].calls.push_back({&timeline, &record});
      exchange_index_[&record] = entry->second;
    }
  }
}

// Lamport's clock. A rank passes the end of a collective only once the others have begun it.
void Causality::run_clocks() {
  const std::vector<Timeline>& timelines = step_->timelines;
  times_.resize(timelines.size());
  // Broadcasts can end before the last member begins, and mismatched calls can form a loop. Then
  // one rank is let through.
  const auto advance = [&](size_t t, bool force) {
    std::vector<uint64_t>& times = times_[t];
    const size_t before = times.size();
    while (times.size() < timelines[t].records().size()) {
      uint64_t time = times.empty() ? 0 : times.back();
      const Record* own = delivery_ended_by(timelines[t], timelines[t].records()[times.size()]);
      if (const Exchange* exchange = own == nullptr ? nullptr : exchange_of(*own)) {
        for (const Event& call : exchange->calls) {
          const std::vector<uint64_t>& theirs = times_[step_->index_of(*call.timeline)];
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
    for (size_t t = 0; t < timelines.size(); ++t) moved = advance(t, false) || moved;
    for (size_t t = 0; t < timelines.size() && !moved; ++t) moved = advance(t, true);
  }
}

const Exchange* Causality::exchange_of(const Record& call) const {
  const auto at = exchange_index_.find(&call);
  return at == exchange_index_.end() ? nullptr : &exchanges_[at->second];
}

uint64_t Causality::time_of(const Event& event) const {
  return times_[step_->index_of(*event.timeline)][event.index()];
}

std::vector<std::optional<Causality::Contact>> Causality::spread_from(
    const std::vector<Event>& sources) const {
  std::vector<std::optional<Contact>> contacts(step_->timelines.size());
  std::vector<size_t> affected_from(contacts.size(), std::numeric_limits<size_t>::max());
  for (const Event& source : sources) {
    size_t& from = affected_from[step_->index_of(*source.timeline)];
    from = std::min(from, source.index());
  }
  for (const Exchange& exchange : exchanges_) {
    std::vector<Event> carriers;
    for (const Event& call : exchange.calls) {
      if (!is_receive(*call.record) &&
          affected_from[step_->index_of(*call.timeline)] <= call.index()) {
        carriers.push_back(call);
      }
    }
    for (const Event& call : exchange.calls) {
      const auto other = std::ranges::find_if(
          carriers, [&](const Event& carrier) { return carrier.timeline != call.timeline; });
      if (other == carriers.end() || is_send(*call.record)) continue;
      // From the call's beginning, because its result is recorded before its end.
      const size_t t = step_->index_of(*call.timeline);
      if (!contacts[t] || call.index() < contacts[t]->index) {
        contacts[t] = Contact{call, other->rank(), call.index()};
      }
      affected_from[t] = std::min(affected_from[t], call.index());
    }
  }
  return contacts;
}

}  // namespace rankscope::analysis
