#include "viewer/explain/routines.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "viewer/explain/clues.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

using Shape = std::tuple<trace::CollectiveKind, trace::DType, uint64_t>;

// One rank's calls on one group, within one operation. Receives only mirror others' sends.
struct Routine {
  Event operation;
  std::vector<Shape> calls;
  bool finished = false;

  // Both could be the same routine, one of them cut short by a hang.
  [[nodiscard]] bool fits(const Routine& other) const {
    const auto [own, theirs] = std::ranges::mismatch(calls, other.calls);
    return (own == calls.end() && (!finished || theirs == other.calls.end())) ||
           (theirs == other.calls.end() && !other.finished);
  }

  [[nodiscard]] bool doubles(const Routine& other) const {
    Routine twice{.finished = other.finished};
    for (const Shape& call : other.calls) twice.calls.insert(twice.calls.end(), 2, call);
    return calls.size() > 1 && !other.calls.empty() && fits(twice);
  }
};

bool is_computation(const Record* record) {
  return record != nullptr && record->scope_begin().kind() == trace::SCOPE_KIND_OPERATION;
}

bool same_pass(const Record& a, const Record& b) {
  return is_computation(&a) && a.scope_begin().name() == b.scope_begin().name() &&
         a.phase() == b.phase() && a.microbatch() == b.microbatch() && a.call() == b.call() &&
         a.recompute_pass() == b.recompute_pass();
}

// Null unless the rank has it exactly once.
const Record* twin_of(const Record& operation, const RankStep& rank_step) {
  const auto same = [&](const Record& other) {
    return other.site() == operation.site() && same_pass(other, operation);
  };
  const auto& records = rank_step.records();
  const auto first = std::ranges::find_if(records, same);
  return first == records.end() || std::any_of(first + 1, records.end(), same) ? nullptr : &*first;
}

Routine routine_of(const Event& operation, const std::string& group) {
  const RankStep& rank_step = *operation.rank_step;
  Routine routine{operation, {}, rank_step.outcome_of(*operation.record) == trace::OUTCOME_DONE};
  for (const Record& record : rank_step.records()) {
    const trace::Collective& call = record.collective();
    if (record.has_collective() && call.group() == group &&
        call.kind() != trace::COLLECTIVE_KIND_RECEIVE &&
        rank_step.operation_of(record) == operation.record) {
      routine.calls.emplace_back(call.kind(), call.dtype(), call.send_count());
    }
  }
  return routine;
}

// The same operation in an earlier layer, on the same rank and tokens.
std::optional<Routine> earlier_routine(const Event& operation, const std::string& group) {
  const std::string family = site_family(operation.record->site());
  for (const Record* other = operation.rank_step->records().data(); other != operation.record;
       ++other) {
    if (same_pass(*other, *operation.record) && site_family(other->site()) == family)
      return routine_of({operation.rank_step, other}, group);
  }
  return std::nullopt;
}

bool sizes_clash(const Exchange& exchange) {
  return std::ranges::any_of(exchange.calls, [&](const Event& call) {
    const trace::Collective& own = call.record->collective();
    const trace::Collective& first = exchange.collective();
    if (own.kind() == trace::COLLECTIVE_KIND_ALL_TO_ALL) {
      // Even splits on both sides must be the same splits.
      const auto even = [](const trace::Collective& each) {
        return each.send_count() == each.receive_count() &&
               std::ranges::adjacent_find(each.send_splits(), std::not_equal_to()) ==
                   each.send_splits().end() &&
               std::ranges::equal(each.send_splits(), each.receive_splits());
      };
      return even(own) && even(first) && own.send_count() != first.send_count();
    }
    return own.dtype() != first.dtype();
  });
}

// The operation in which the exchange went wrong: a member has left it, yet the call is part of it.
const Record* disturbed_operation(const StepView& view, const Exchange& exchange) {
  std::vector<const Record*> operations;
  for (const Event& call : exchange.calls) {
    const Record* operation = call.rank_step->operation_of(*call.record);
    const auto same = [&](const Record* other) {
      return other->site() == operation->site() && same_pass(*other, *operation);
    };
    if (is_computation(operation) && std::ranges::none_of(operations, same))
      operations.push_back(operation);
  }
  if (operations.size() == 1 && exchange.calls.size() == exchange.members.size())
    return sizes_clash(exchange) ? operations.front() : nullptr;
  for (const Record* operation : operations) {
    for (const int64_t rank : exchange.members) {
      const RankStep& rank_step = *view.step.rank_step_of(rank);
      const Record* twin = twin_of(*operation, rank_step);
      if (twin == nullptr || rank_step.outcome_of(*twin) != trace::OUTCOME_DONE) continue;
      const auto theirs = std::ranges::find(exchange.calls, rank, &Event::rank);
      if (theirs == exchange.calls.end() || theirs->record > rank_step.end_of(*twin))
        return operation;
    }
  }
  return nullptr;
}

struct Suspects {
  std::vector<Routine> routines;
  Routine usual;
  std::string measure;
  Confidence confidence = Confidence::proven;
};

Suspects by_own_past(const std::vector<Routine>& routines, const std::string& group) {
  Suspects suspects;
  for (const Routine& routine : routines) {
    const auto earlier = earlier_routine(routine.operation, group);
    if (!earlier || routine.fits(*earlier)) continue;
    suspects.routines.push_back(routine);
    suspects.usual = *earlier;
    suspects.measure = "at " + earlier->operation.record->site();
  }
  // Then the calls depend on the layer's data, and the past is no measure.
  if (suspects.routines.size() == routines.size()) return {};
  return suspects;
}

Suspects by_peers(const std::vector<Routine>& routines) {
  Suspects best;
  for (const Routine& usual : routines) {
    Suspects suspects{.usual = usual,
                      .measure = fmt::format("on rank {}", usual.operation.rank()),
                      .confidence = Confidence::likely};
    std::ranges::copy_if(routines, std::back_inserter(suspects.routines),
                         [&](const Routine& routine) { return !routine.fits(usual); });
    // Without a majority, only leaving out or doubling every call tells who is wrong.
    const bool telling = std::ranges::all_of(suspects.routines, [&](const Routine& routine) {
      return routine.calls.empty() || routine.doubles(usual);
    });
    if (suspects.routines.empty() || !(telling || 2 * suspects.routines.size() < routines.size()))
      continue;
    if (best.routines.empty() || suspects.routines.size() < best.routines.size())
      best = std::move(suspects);
  }
  return best;
}

Clue describe(const StepView& view, const Exchange& exchange, const Suspects& suspects) {
  std::vector<Event> operations;
  for (const Routine& routine : suspects.routines) operations.push_back(routine.operation);
  Clue clue = clue_at(view, operations, Kind::collective_mismatch);
  Finding& finding = clue.finding;
  const Routine& own = suspects.routines.front();
  const std::string& group = exchange.collective().group();
  const bool skips = own.finished && own.calls.size() < suspects.usual.calls.size();
  finding.confidence = suspects.confidence;
  finding.victims = without(exchange.members, finding.ranks);
  finding.message = fmt::format("Within {}, calls over {} are {} by {}", finding.place.site, group,
                                skips                         ? "skipped"
                                : own.doubles(suspects.usual) ? "repeated"
                                                              : "changed",
                                who(view, finding.ranks));
  const auto sizes = [](const Routine& routine) {
    std::vector<int64_t> counts;
    for (const Shape& call : routine.calls)
      counts.push_back(static_cast<int64_t>(std::get<2>(call)));
    return counts;
  };
  const auto text = [&](const Routine& routine) {
    return routine.calls.empty() ? std::string("nothing")
                                 : fmt::format("{} elements", fmt::join(sizes(routine), ", "));
  };
  finding.details = {fmt::format("There it sends {}; {}, the same operation sends {}.", text(own),
                                 suspects.measure, text(suspects.usual))};
  finding.evidence = {{"group", group},
                      {"sequence", static_cast<int64_t>(exchange.collective().sequence())},
                      {"sent", sizes(own)},
                      {"usually_sent", sizes(suspects.usual)}};
  finding.advice =
      "Every member must make the same calls in the same order. Look for a branch or a retry there "
      "that depends on the rank or on its data.";
  return clue;
}

}  // namespace

std::optional<Clue> find_broken_routine(const StepView& view) {
  for (const Exchange& exchange : view.causality.exchanges()) {
    const Record* operation = disturbed_operation(view, exchange);
    if (operation == nullptr) continue;
    const std::string& name = exchange.collective().group();
    const trace::Group* group = find_group(exchange.calls.front().rank_step->header(), name);
    if (group == nullptr || !view.run.is_whole()) return std::nullopt;
    std::vector<Routine> routines;
    for (const int64_t rank : group->ranks()) {
      const RankStep* rank_step = view.step.rank_step_of(rank);
      if (const Record* twin = rank_step == nullptr ? nullptr : twin_of(*operation, *rank_step))
        routines.push_back(routine_of({rank_step, twin}, name));
    }
    Suspects suspects = by_own_past(routines, name);
    if (suspects.routines.empty()) suspects = by_peers(routines);
    if (suspects.routines.empty()) return std::nullopt;
    return describe(view, exchange, suspects);
  }
  return std::nullopt;
}

}  // namespace rankscope::analysis
