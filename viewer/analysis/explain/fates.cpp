#include "viewer/analysis/explain/fates.h"

#include <algorithm>
#include <chrono>

namespace rankscope::analysis {
namespace {

// The recorder beats several times a second. This leaves room for a loaded machine.
constexpr uint64_t heartbeat_patience_ns = 2'000'000'000;

uint64_t unix_ns(const trace::Header& header, uint64_t time_ns) {
  return header.start_unix_ns() + (time_ns - header.start_time_ns());
}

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

// The step of its last scope. Metrics and deaths can lie beyond a step filter.
int64_t last_step_of(const trace::Process& process) {
  int64_t last = -1;
  for (const trace::ChunkSummary& chunk : process.chunks)
    last = std::max<int64_t>(last, chunk.last_step());
  return last;
}

void find_work(const StepView& view, const Timeline& timeline, Fate& fate) {
  for (const Record& record : timeline.records()) {
    const bool begins = record.has_scope_begin() || record.has_collective();
    if (!begins && !record.has_tensor() && !record.has_launch()) continue;
    if (is_capture(record)) continue;
    fate.busy_until_ns = std::max(fate.busy_until_ns, unix_ns(timeline.header(), record.time_ns()));
    const auto outcome = begins ? timeline.outcome_of(record) : trace::OUTCOME_DONE;
    if (outcome == trace::OUTCOME_DONE || !is_operation(record)) {
      if (!fate.inside_work && !record.site().empty()) fate.work = {&timeline, &record};
      continue;
    }
    fate.work = {&timeline, &record};
    fate.inside_work = true;
    if (!record.has_collective()) continue;
    fate.calls.push_back(fate.work);
    fate.timed_out = fate.timed_out || outcome == trace::OUTCOME_TIMED_OUT;
    if (const Exchange* exchange = view.causality.exchange_of(record)) {
      for (const int64_t rank : exchange->absent()) add_rank(fate.awaited, rank);
    }
  }
}

}  // namespace

Fates::Fates(const Run& run) : run_(run) {
  const auto now = static_cast<uint64_t>(
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
  for (size_t i = 0; i < run.processes().size(); ++i) {
    const trace::Process& process = run.process(run.processes()[i]);
    Fate& fate = fates_.emplace_back(Fate{.process = &process, .rank = process.header.rank()});
    if (fate.closed_well()) continue;
    fate.death = read_death(run.reader(), run.processes()[i]);
    const StepView& view = view_of(last_step_of(process));
    find_work(view, view.step.timelines[i], fate);
    if (!fate.inside_work && view.step.number >= 0 && view.step.timelines[i].finished()) {
      // Between steps or after the last, as when it saves a checkpoint.
      const StepView& outside = view_of(-1);
      Fate later = fate;
      find_work(outside, outside.step.timelines[i], later);
      if (later.inside_work) fate = later;
    }
    fate.seen_until_ns = std::max(process.heartbeat_unix_ns, fate.busy_until_ns);
    if (fate.death) fate.seen_until_ns = unix_ns(process.header, fate.death->time_ns());
    fate.alive =
        !process.close && !fate.death && process.heartbeat_unix_ns + heartbeat_patience_ns > now;
  }
}

const StepView& Fates::view_of(int64_t step) {
  auto& view = views_[step];
  if (!view) view = std::make_unique<StepView>(run_, step, nullptr);
  return *view;
}

}  // namespace rankscope::analysis
