#include "viewer/model/events.h"

#include <fmt/format.h>

#include <algorithm>

#include "formats/trace/conventions.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {

std::vector<Event> find_events(const StepView& view,
                               const std::function<bool(const Record&)>& wanted) {
  std::vector<Event> events;
  for (const RankStep& rank_step : view.step.rank_steps) {
    for (const Record& record : rank_step.records()) {
      if (wanted(record)) events.push_back({&rank_step, &record});
    }
  }
  return events;
}

std::vector<Event> find_tensors(const StepView& view, std::string_view name) {
  std::vector<Event> events;
  for (const auto& [key, tensor] : view.assembly.tensors()) {
    if (key.name != name) continue;
    for (const Event& copy : tensor.copies()) {
      if (copy.tensor().has_fingerprint()) events.push_back(copy);
    }
  }
  std::ranges::sort(events, {},
                    [](const Event& event) { return std::pair(event.rank_step, event.record); });
  return events;
}

Place origin_of(const Event& event) {
  Place place = place_of(*event.record);
  const Record* producer = event.record->has_tensor() ? event.operation() : nullptr;
  const trace::TensorRole role = event.tensor().role();
  if (producer == nullptr || !has_inferred_inputs(*producer) || producer->site() == place.site ||
      role == trace::TENSOR_ROLE_PARAMETER_GRADIENT || role == trace::TENSOR_ROLE_PARAMETER ||
      role == trace::TENSOR_ROLE_DATA ||
      place.tensor.starts_with(trace::tensor_names::cu_seqlens) ||
      place.tensor == trace::tensor_names::loss_mask)
    return place;
  if (place.site.starts_with(producer->site() + ".")) {
    place.tensor = place.site.substr(producer->site().size() + 1) + "." + place.tensor;
  } else if (role == trace::TENSOR_ROLE_ACTIVATION_GRADIENT) {
    place.tensor = trace::tensor_names::grad_input;
  } else {
    place.tensor = place.site + "." + place.tensor;
  }
  place.site = producer->site();
  return place;
}

void add_source_line(const Event& event, Finding& finding) {
  const Record* operation = event.operation();
  if (operation == nullptr) return;
  const auto source = find_value(operation->scope_begin().attributes(), trace::scope_keys::source);
  if (!source) return;
  const std::string& name = operation->scope_begin().name();
  finding.details.push_back(
      fmt::format("The operator is {}, {} {}.", name,
                  phase_of(*operation) == Phase::backward ? "in the backward pass of" : "called at",
                  text_of(*source)));
  finding.evidence.insert(finding.evidence.end(), {{"operator", name}, {"source", *source}});
}

std::string dataset_origin(const Event& near, const Token& token) {
  constexpr size_t fields = 5;
  for (const Record& record : near.rank_step->records()) {
    if (record.tensor().name() != trace::tensor_names::documents) continue;
    const auto rows = near.rank_step->integers(record).value_or(std::vector<int64_t>());
    for (size_t at = 0; at + fields <= rows.size(); at += fields) {
      const int64_t into = token.position - rows[at + 1];
      if (rows[at] == token.sample && into >= 0 && into < rows[at + 2]) {
        return fmt::format(" (sequence {} of the dataset, offset {})", rows[at + 3],
                           rows[at + 4] + into);
      }
    }
  }
  return {};
}

Ranks unseen_peers(const StepView& view, const Event& origin) {
  const Record* operation = origin.operation();
  const bool narrow = operation != nullptr && view.run.header().filters().sites().empty();
  Ranks unseen;
  for (const Record* call = narrow ? operation : origin.rank_step->records().data();
       call < origin.record; ++call) {
    const Exchange* exchange = view.causality.exchange_of({origin.rank_step, call});
    if (exchange == nullptr || call->collective().kind() == trace::COLLECTIVE_KIND_SEND) continue;
    const Ranks members = members_of(call_of({origin.rank_step, call}), origin.header());
    add_ranks(unseen, without(members, ranks_of(exchange->calls)));
  }
  return unseen;
}

}  // namespace rankscope::analysis
