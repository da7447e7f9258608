// Finds the events of a step, and says where each comes from.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "viewer/model/step_view.h"

namespace rankscope::analysis {

std::vector<Event> find_events(const StepView& view,
                               const std::function<bool(const Record&)>& wanted);

// The tensors of this name that have a fingerprint, by process and then in time order.
std::vector<Event> find_tensors(const StepView& view, std::string_view name);

// Events with equal keys, each group and the list of them in logical time.
template <typename Key>
std::vector<std::vector<Event>> group_events(const StepView& view, std::vector<Event> events,
                                             const Key& key) {
  std::ranges::stable_sort(events, {},
                           [&](const Event& event) { return view.causality.time_of(event); });
  std::vector<std::vector<Event>> groups;
  std::map<std::decay_t<decltype(key(Event()))>, size_t> known;
  for (const Event& event : events) {
    const auto [entry, added] = known.try_emplace(key(event), groups.size());
    if (added) groups.emplace_back();
    groups[entry->second].push_back(event);
  }
  return groups;
}

// The recorder saw only the tensors at a module's boundary, and lists those that it may have read.
inline bool has_inferred_inputs(const Record& operation) {
  return operation.scope_begin().inputs_inferred();
}

// Where an event's tensor was made. Hooks name a tensor after the module boundary at which they
// first see it, which for an input or a gradient is not the code that made it.
Place origin_of(const Event& event);

// Names the operator that made the event's tensor and its line of source, if the trace has them.
void add_source_line(const Event& event, Finding& finding);

inline std::string who(const StepView& view, const Ranks& ranks) {
  return view.run.describe_ranks(ranks);
}

// Where a token came from, as " (sequence 12 of the dataset, offset 40)"; empty if unknown.
std::string dataset_origin(const Event& near, const Token& token);

// Members of this rank's earlier collectives whose own calls the trace does not hold.
Ranks unseen_peers(const StepView& view, const Event& origin);

}  // namespace rankscope::analysis
