#include "viewer/explain/collectives.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "formats/trace/origin.h"
#include "viewer/explain/clues.h"
#include "viewer/explain/routines.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

using Calls = std::vector<Event>;

// Which call of the program it is. The two ends of a send may sit at different sites.
std::string purpose_of(const Event& event) {
  const Record& record = *event.record;
  const trace::Collective& call = record.collective();
  if (has_two_ends(call)) return {};
  return fmt::format("{} {} {} {} {} {}", static_cast<int>(call.kind()),
                     static_cast<int>(call.reduce_op()), record.site(),
                     static_cast<int>(record.phase()), record.microbatch(),
                     record.recompute_pass());
}

// What members must agree on even when they make the same call.
std::string payload_of(const Event& event) {
  const trace::Collective& call = event.record->collective();
  uint64_t count = call.send_count();
  if (call.kind() == trace::COLLECTIVE_KIND_RECEIVE ||
      call.kind() == trace::COLLECTIVE_KIND_ALL_GATHER)
    count = call.receive_count();
  const bool uneven = call.kind() == trace::COLLECTIVE_KIND_ALL_TO_ALL ||
                      call.kind() == trace::COLLECTIVE_KIND_GATHER ||
                      call.kind() == trace::COLLECTIVE_KIND_SCATTER ||
                      call.kind() == trace::COLLECTIVE_KIND_OTHER;
  if (call.kind() == trace::COLLECTIVE_KIND_BROADCAST)
    count = std::max(count, call.receive_count());
  return fmt::format("{} {}", static_cast<int>(call.dtype()), uneven ? 0 : count);
}

// The largest camp first.
std::vector<Calls> camps_of(const StepView& view, const Calls& calls,
                            std::string (*key)(const Event&)) {
  auto camps = group_events(view, calls, key);
  std::ranges::stable_sort(camps, std::greater(), &Calls::size);
  return camps;
}

// The rank's call before this one in the same group, and the one after.
const Record* neighbour_of(const Event& call, int direction) {
  const std::vector<Record>& records = call.rank_step->records();
  for (size_t i = call.index() + direction; i < records.size(); i += direction) {
    if (records[i].has_collective() &&
        records[i].collective().group() == call.record->collective().group() &&
        records[i].collective().kind() != trace::COLLECTIVE_KIND_RECEIVE) {
      return &records[i];
    }
  }
  return nullptr;
}

// The same call on the same data as the one before it.
bool is_repeat(const Event& call) {
  const Record* before = neighbour_of(call, -1);
  if (before == nullptr) return false;
  const Event earlier{call.rank_step, before};
  const auto inputs = call.rank_step->inputs(*call.record);
  const bool same_data =
      std::ranges::equal(before->collective().inputs(), call.record->collective().inputs()) ||
      (inputs.size() == 1 && inputs[0]->scope() == before->id());
  return purpose_of(earlier) == purpose_of(call) && payload_of(earlier) == payload_of(call) &&
         same_data;
}

// The rank has been through the place where the others make this call, and gone on.
bool has_passed(const RankStep& rank_step, const Event& call) {
  if (rank_step.finished()) return true;
  const Record& wanted = *call.record;
  const auto here = [&](const Record& record) {
    return record.site() == wanted.site() && record.phase() == wanted.phase() &&
           record.microbatch() == wanted.microbatch() &&
           record.recompute_pass() == wanted.recompute_pass();
  };
  const auto last = std::find_if(
      rank_step.records().rbegin(), rank_step.records().rend(), [&](const Record& record) {
        return (is_operation(record) || record.has_tensor()) && here(record);
      });
  // It may do other work first, as the caller did; then that work would precede the call there too.
  std::set<std::string> earlier_work;
  const auto work_of = [](const Record& record) {
    return fmt::format("{} {} {} {}", record.site(), static_cast<int>(record.phase()),
                       record.microbatch(), record.recompute_pass());
  };
  for (const Record* record = call.rank_step->records().data(); record != call.record; ++record) {
    if (is_operation(*record)) earlier_work.insert(work_of(*record));
  }
  return last != rank_step.records().rend() &&
         std::any_of(rank_step.records().rbegin(), last, [&](const Record& record) {
           return is_operation(record) && !earlier_work.contains(work_of(record));
         });
}

Finding mismatch_at(const Event& call) {
  const trace::Collective& collective = call.record->collective();
  return {.kind = Kind::collective_mismatch,
          .place = place_of(*call.record),
          .evidence = {{"group", collective.group()},
                       {"sequence", static_cast<int64_t>(collective.sequence())}}};
}

void list_calls(const std::vector<Calls>& camps, Finding& finding) {
  std::vector<std::string> calls;
  for (const Calls& camp : camps) {
    calls.push_back(fmt::format("{}: {} at {}", name_ranks(ranks_of(camp)),
                                describe(camp.front().record->collective()),
                                describe(place_of(*camp.front().record))));
  }
  finding.evidence.emplace_back("calls", calls);
  calls.resize(std::min<size_t>(calls.size(), 4));
  finding.details = std::move(calls);
}

Finding describe_skip(const StepView& view, const Calls& makers, const Ranks& skippers) {
  Finding finding = mismatch_at(makers.front());
  const trace::Collective& call = makers.front().record->collective();
  finding.ranks = skippers;
  finding.message = fmt::format("The {} over {} at {} is skipped by {}", name_of(call.kind()),
                                call.group(), finding.place.site, who(view, skippers));
  finding.advice =
      "Every member must make every call. Look for a branch there that depends on the rank or on "
      "its data.";
  return finding;
}

Finding describe_repeat(const StepView& view, const Calls& repeaters) {
  Finding finding = mismatch_at(repeaters.front());
  const trace::Collective& call = repeaters.front().record->collective();
  finding.ranks = ranks_of(repeaters);
  finding.message =
      fmt::format("The {} over {} at {} is called once more by {} than by the others",
                  name_of(call.kind()), call.group(), finding.place.site, who(view, finding.ranks));
  finding.advice = "Look for a hook or a retry that runs on those ranks only.";
  return finding;
}

// In a PyTorch job each rank's steps are inferred, so a member may hold its call in another step.
// Had it left the call out, some rank would have been kept waiting in the end.
bool met_in_another_step(const StepView& view, const Exchange& exchange) {
  const auto ended_well = [](const RankStep& rank_step) {
    return rank_step.process().close && rank_step.process().close->exit_code() == 0;
  };
  const auto returned = [](const Event& call) {
    return call.rank_step->outcome_of(*call.record) == trace::OUTCOME_DONE;
  };
  return find_value(view.run.header().libraries(), "torch") &&
         std::ranges::all_of(view.step.rank_steps, ended_well) &&
         std::ranges::all_of(exchange.calls, returned);
}

// Members make different calls under one number, or some make none and go on.
std::optional<Finding> compare_purposes(const StepView& view, const Exchange& exchange) {
  const std::vector<Calls> camps = camps_of(view, exchange.calls, purpose_of);
  if (has_two_ends(exchange.collective())) return std::nullopt;
  if (camps.size() == 1 && met_in_another_step(view, exchange)) return std::nullopt;
  std::optional<Finding> finding;
  for (const Calls& camp : camps) {
    Ranks ahead;
    for (const int64_t rank : without(exchange.members, ranks_of(camp))) {
      if (has_passed(*view.step.rank_step_of(rank), camp.front())) ahead.push_back(rank);
    }
    // An absent member's calls may only be missing from the trace.
    if (ahead.empty() || (camps.size() == 1 && !view.run.is_whole())) continue;
    const bool outvoted = camp.size() < ahead.size() && 2 * ahead.size() > exchange.members.size();
    // A member that made this call here only under a later number was behind, not ahead.
    const auto makes_it_later = [&](const Event& other) {
      const Record* next = neighbour_of(other, 1);
      return has_rank(ahead, other.rank()) && next != nullptr &&
             purpose_of({other.rank_step, next}) == purpose_of(camp.front()) &&
             purpose_of(other) != purpose_of(camp.front());
    };
    if (std::ranges::any_of(exchange.calls, makes_it_later)) continue;
    finding = is_repeat(camp.front()) || outvoted ? describe_repeat(view, camp)
                                                  : describe_skip(view, camp, ahead);
    if (outvoted && !is_repeat(camp.front())) finding->confidence = Confidence::likely;
    break;
  }
  if (!finding && camps.size() == 1) return std::nullopt;
  if (!finding) {
    // Within one operation: the calls themselves must tell which member is out of step.
    const auto repeat =
        std::ranges::find_if(camps, [](const Calls& camp) { return is_repeat(camp.front()); });
    if (repeat != camps.end()) {
      finding = describe_repeat(view, *repeat);
    } else {
      finding = mismatch_at(camps.back().front());
      finding->ranks = without(ranks_of(exchange.calls), ranks_of(camps.front()));
      finding->message =
          fmt::format("Members of group {} make different calls as its call {}",
                      exchange.collective().group(), exchange.collective().sequence());
      finding->advice = "Every member must make the same calls in the same order.";
      if (camps[0].size() == camps[1].size()) leave_open(*finding, ranks_of(exchange.calls));
    }
  }
  list_calls(camps, *finding);
  return finding;
}

std::optional<Finding> compare_payloads(const StepView& view, const Exchange& exchange) {
  const std::vector<Calls> camps = camps_of(view, exchange.calls, payload_of);
  if (camps.size() > 1) {
    Finding finding = mismatch_at(camps.back().front());
    const bool dtypes = camps[0].front().record->collective().dtype() !=
                        camps[1].front().record->collective().dtype();
    finding.ranks = without(ranks_of(exchange.calls), ranks_of(camps.front()));
    finding.message = fmt::format(
        "Members give different {} to the {} over {} at {}", dtypes ? "dtypes" : "sizes",
        name_of(exchange.collective().kind()), exchange.collective().group(), finding.place.site);
    finding.advice = "Look for a shape or dtype there that depends on the rank's own data.";
    if (camps[0].size() == camps[1].size()) leave_open(finding, ranks_of(exchange.calls));
    list_calls(camps, finding);
    return finding;
  }
  if (exchange.collective().kind() != trace::COLLECTIVE_KIND_ALL_TO_ALL) return std::nullopt;
  const trace::Group* group =
      find_group(exchange.calls.front().rank_step->header(), exchange.collective().group());
  const auto index_of = [&](const Event& call) {
    return static_cast<int>(std::ranges::find(group->ranks(), call.rank()) -
                            group->ranks().begin());
  };
  for (const Event& from : exchange.calls) {
    for (const Event& to : exchange.calls) {
      const auto& sent = from.record->collective().send_splits();
      const auto& awaited = to.record->collective().receive_splits();
      if (index_of(to) >= sent.size() || index_of(from) >= awaited.size() ||
          sent[index_of(to)] == awaited[index_of(from)])
        continue;
      Finding finding = mismatch_at(from);
      finding.message = fmt::format(
          "In the all-to-all over {} at {}, rank {} sends {} to rank {}, which expects {}",
          group->name(), finding.place.site, from.rank(),
          counted(static_cast<int64_t>(sent[index_of(to)]), "element"), to.rank(),
          awaited[index_of(from)]);
      finding.advice = "Exchange the counts first, and derive both sides' splits from them.";
      Ranks both{from.rank()};
      add_rank(both, to.rank());
      leave_open(finding, both);
      return finding;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Clue> find_collective_mismatches(const StepView& view) {
  // An imported trace is only a window on the job, so an absent call proves nothing there.
  if (!trace::origin_of(view.run.header()).empty()) return {};
  std::vector<Clue> clues;
  for (const Exchange& exchange : view.causality.exchanges()) {
    if (exchange.calls.size() == exchange.members.size() && exchange.calls.size() < 2) continue;
    std::optional<Finding> finding = compare_purposes(view, exchange);
    if (!finding) finding = compare_payloads(view, exchange);
    if (!finding) continue;
    if (!finding->ranks.empty()) finding->victims = without(exchange.members, finding->ranks);
    uint64_t time = view.causality.time_of(exchange.calls.front());
    for (const Event& call : exchange.calls) time = std::min(time, view.causality.time_of(call));
    if (clues.empty() || time < clues.front().time) clues = {{std::move(*finding), time}};
  }
  // Sends that are out of step can pair up for a long time, and clash only somewhere else.
  if (!clues.empty() || !view.step.finished()) {
    auto clue = find_broken_routine(view);
    const auto tells_more = [&](const Clue& other) {
      return other.finding.ranks.empty() ||
             (clue->time < other.time && clue->finding.place.site != other.finding.place.site);
    };
    if (clue && std::ranges::all_of(clues, tells_more)) clues = {std::move(*clue)};
  }
  return clues;
}

}  // namespace rankscope::analysis
