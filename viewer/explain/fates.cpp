#include "viewer/explain/fates.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "formats/trace/wall_clock.h"
#include "viewer/explain/clues.h"

namespace rankscope::analysis {
namespace {

// The recorder beats several times a second. This leaves room for a loaded machine.
constexpr auto heartbeat_patience = std::chrono::milliseconds(1500);

std::optional<Record> read_death(const trace::Reader& reader, size_t process) {
  std::optional<Record> first;
  reader.read(
      process,
      [](const trace::ChunkSummary& chunk) {
        return (chunk.kinds() & trace::kind_bit(Record::kDeath)) != 0;
      },
      [&](Record& record, uint32_t /*stream*/) {
        if (!record.has_death()) return;
        const bool again = first && record.death().kind() == trace::DEATH_KIND_SIGNAL &&
                           record.death().signal() == first->death().signal();
        if (!first ||
            (again ? record.death().frames_size() > 0 : record.time_ns() < first->time_ns()))
          first = std::move(record);
      });
  return first;
}

// Looks at the folder again to see whose heartbeat moves. The reader's view may be minutes old, and
// a recent beat alone does not tell a running process from one killed a moment ago.
void find_the_living(const trace::Reader& reader, std::vector<Fate>& fates) {
  std::map<uint64_t, Fate*> unknown;
  for (Fate& fate : fates) {
    const trace::Process& process = *fate.process;
    if (!process.close && !fate.death && process.heartbeat_unix_ns != 0)
      unknown[process.header.process_id()] = &fate;
  }
  const auto give_up = std::chrono::steady_clock::now() + heartbeat_patience;
  while (!unknown.empty() && std::chrono::steady_clock::now() < give_up) {
    const auto cutoff = std::chrono::nanoseconds(
        (std::chrono::system_clock::now() - heartbeat_patience).time_since_epoch());
    const trace::Reader again(reader.folder());
    for (const trace::Process& process : again.processes()) {
      const auto entry = unknown.find(process.header.process_id());
      if (entry == unknown.end()) continue;
      Fate& fate = *entry->second;
      fate.alive = process.close || process.heartbeat_unix_ns > fate.process->heartbeat_unix_ns;
      if (fate.alive || std::cmp_less(process.heartbeat_unix_ns, cutoff.count()))
        unknown.erase(entry);
    }
    if (!unknown.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

// Another member got through the call, so this one was not kept waiting in it.
bool others_completed(const Exchange& exchange) {
  return exchange.absent().empty() && std::ranges::any_of(exchange.calls, [](const Event& call) {
           return call.rank_step->outcome_of(*call.record) == trace::OUTCOME_DONE;
         });
}

// The job caught the exception that ended its work, and has run another module since.
bool recovered(const Fate& fate, const Record& next) {
  return fate.inside_work && has_inferred_inputs(next) && has_inferred_inputs(*fate.work.record) &&
         fate.work.rank_step->outcome_of(*fate.work.record) == trace::OUTCOME_FAILED &&
         fate.work.rank_step->end_of(*fate.work.record) < &next;
}

void find_work(const StepView& view, const RankStep& rank_step, Fate& fate) {
  for (const Record& record : rank_step.records()) {
    const bool begins = record.has_scope_begin() || record.has_collective();
    if (!begins && !record.has_tensor() && !record.has_launch()) continue;
    if (is_capture(record)) continue;
    fate.busy_until_ns =
        std::max(fate.busy_until_ns, trace::unix_ns_of(rank_step.header(), record.time_ns()));
    if (recovered(fate, record)) fate.inside_work = false;
    const auto outcome = begins ? rank_step.outcome_of(record) : trace::OUTCOME_DONE;
    if (outcome == trace::OUTCOME_DONE || !is_operation(record)) {
      if (!fate.inside_work && !record.site().empty()) fate.work = {&rank_step, &record};
      continue;
    }
    fate.work = {&rank_step, &record};
    fate.inside_work = true;
    if (!record.has_collective()) continue;
    const Exchange* exchange = view.causality.exchange_of(fate.work);
    if (!outcome && exchange != nullptr && others_completed(*exchange)) continue;
    fate.calls.push_back(fate.work);
    fate.timed_out = fate.timed_out || outcome == trace::OUTCOME_TIMED_OUT;
    for (const int64_t rank : exchange != nullptr ? exchange->absent() : Ranks())
      add_rank(fate.awaited, rank);
  }
}

}  // namespace

Fates::Fates(const Run& run) : run_(run) {
  for (size_t i = 0; i < run.processes().size(); ++i) {
    const trace::Process& process = run.process(run.processes()[i]);
    Fate& fate = fates_.emplace_back(Fate{.process = &process, .rank = process.header.rank()});
    if (fate.closed_well()) continue;
    fate.death = read_death(run.reader(), run.processes()[i]);
    const StepView& view = view_of(last_step_of(process));
    find_work(view, view.step.rank_steps[i], fate);
    if (!fate.inside_work && view.step.number >= 0 && view.step.rank_steps[i].finished()) {
      // Between steps or after the last, as when it saves a checkpoint.
      const StepView& outside = view_of(-1);
      Fate later = fate;
      find_work(outside, outside.step.rank_steps[i], later);
      if (later.inside_work) fate = later;
    }
    fate.seen_until_ns = std::max(process.heartbeat_unix_ns, fate.busy_until_ns);
    if (fate.death) fate.seen_until_ns = trace::unix_ns_of(process.header, fate.death->time_ns());
  }
  find_the_living(run.reader(), fates_);
}

const StepView& Fates::view_of(int64_t step) {
  auto& view = views_[step];
  if (!view) view = std::make_unique<StepView>(run_, step);
  return *view;
}

}  // namespace rankscope::analysis
