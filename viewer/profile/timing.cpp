#include "viewer/profile/timing.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "viewer/model/innermost.h"
#include "viewer/model/step_parts.h"

namespace rankscope::profile {
namespace {

using namespace analysis;

// Work that starts this long after its launch, in nanoseconds, was behind other work.
constexpr double backlog = 1e6;

// What a process's steps so far leave to its next.
struct History {
  int64_t device_step = -1;            // the last with device times
  std::optional<uint64_t> busy_until;  // on the device's clock
  LostLead lead;
  std::optional<double> tail;  // what followed the last operation
};

// Without the step before, the device may have been busy with it until its first work here. If
// that began at once, the host is taken to have been as far ahead as it is at this step's end.
double begin_after_gap(const RankActivity& activity) {
  const Interval host = *activity.extent;
  if (activity.work.empty()) return host.begin;
  const Work first =
      std::ranges::min(activity.work, {}, [](const Work& one) { return one.time.begin; });
  const double lead = first.time.begin - first.launched > backlog
                          ? HUGE_VAL
                          : std::max(activity.device_end - host.end, 0.0);
  return std::max(host.begin, std::min(first.time.begin, host.begin + lead));
}

// From the end of the earlier steps' work to the end of this one's, however far the host is ahead.
Interval extent_on_device(const RankActivity& activity, int64_t step, History& history) {
  Interval extent = *activity.extent;
  if (std::exchange(history.device_step, step) != step - 1) {
    history.busy_until.reset();
    history.lead = {};
    extent.begin = begin_after_gap(activity);
  }
  double busy_until = activity.device_end;
  if (history.busy_until) {
    const double earlier = nanoseconds_between(activity.device_origin, *history.busy_until);
    extent.begin = std::max(extent.begin, earlier);
    busy_until = std::max(busy_until, earlier);
  }
  extent.end = std::max({extent.begin, extent.end, busy_until});
  if (std::isfinite(busy_until))
    history.busy_until = activity.device_origin + std::llround(busy_until);
  return extent;
}

// The hooks leave a step open until the next begins, so the last one holds all that follows the
// loop, such as a checkpoint and its barrier. It gets the tail of the step before instead.
void cut_tail(const RankActivity& activity, bool is_last, History& history, Interval& extent) {
  double operations_end = extent.begin;
  double work_end = extent.begin;
  for (const Work& work : activity.work) {
    if (work.kind == Work::Kind::recorder) continue;
    const Record& place = *activity.spans[work.span].record;
    if (!is_operation(place)) continue;
    work_end = std::max(work_end, work.time.end);
    if (!place.has_collective()) operations_end = std::max(operations_end, work.time.end);
  }
  if (operations_end == extent.begin) return;
  const double tail = std::max(extent.end - operations_end, 0.0);
  const double usual = std::exchange(history.tail, tail).value_or(work_end - operations_end);
  if (is_last && tail > 2 * usual) extent.end = operations_end + usual;
}

// The next step's work can begin on one stream while another still runs this step's.
void borrow_work(const RankActivity& next, double until, RankActivity& activity) {
  const double shift = nanoseconds_between(activity.device_origin, next.device_origin);
  for (Work work : next.work) {
    work.time = {work.time.begin + shift, work.time.end + shift};
    if (work.time.begin >= until) continue;
    work.launched += shift;
    if (work.kind != Work::Kind::recorder) {
      const Span& theirs = next.spans[std::exchange(work.span, activity.spans.size())];
      activity.spans.push_back({.record = theirs.record,
                                .borrowed = true,
                                .arrival = theirs.arrival + shift,
                                .waited_for = theirs.waited_for});
    }
    activity.work.push_back(work);
  }
}

// Gives each moment of the extent to one piece of work, and returns the moments that are left.
std::vector<Gap> share_out(const std::vector<Work>& work, Interval extent, RankTiming& timing) {
  std::vector<Gap> gaps;
  double now = extent.begin;
  auto sweep = innermost_sweep<double>([&](size_t i, double from, double to) {
    if (from > now) gaps.push_back({{now, from}, work[i].launched});
    now = to;
    if (work[i].kind == Work::Kind::recorder) {
      timing.device.recorder += (to - from) / second;
      return;
    }
    Span& span = timing.spans[work[i].span];
    if (work[i].kind != Work::Kind::communication) {
      span.times.compute += (to - from) / second;
      return;
    }
    const double arrival = std::clamp(span.arrival, from, to);
    span.times.waiting += (arrival - from) / second;
    span.times.communication += (to - arrival) / second;
  });
  for (size_t i = 0; i < work.size(); ++i) {
    sweep.add(i, work[i].time.begin, work[i].time.end,
              timing.timer == Timer::device ? static_cast<int>(work[i].kind) : 0);
  }
  sweep.finish();
  if (now < extent.end) gaps.push_back({{now, extent.end}, HUGE_VAL});
  return gaps;
}

// What the collectives did behind other work, which shows if they get all their moments.
void find_overlap(const std::vector<Work>& work, RankTiming& timing) {
  std::vector<Interval> waits;
  auto sweep = innermost_sweep<double>([&](size_t i, double from, double to) {
    Span& span = timing.spans[work[i].span];
    const double arrival = std::clamp(span.arrival, from, to);
    span.hidden += (to - arrival) / second;
    if (arrival > from) waits.push_back({from, arrival});
  });
  for (size_t i = 0; i < work.size(); ++i) {
    if (work[i].kind == Work::Kind::communication)
      sweep.add(i, work[i].time.begin, work[i].time.end);
  }
  sweep.finish();
  for (Span& span : timing.spans) {
    span.hidden -= span.times.communication;
    if (span.hidden < 0.5 / second) span.hidden = 0;
    timing.device.hidden += span.hidden;
  }

  std::vector<double> earlier_waits{0};
  for (const Interval wait : waits) earlier_waits.push_back(earlier_waits.back() + wait.length());
  const auto waited_until = [&](double time) {
    const auto wait = std::ranges::upper_bound(waits, time, {}, &Interval::end);
    return earlier_waits[wait - waits.begin()] +
           (wait == waits.end() ? 0 : std::max(time - wait->begin, 0.0));
  };
  for (const Work& one : work) {
    if (one.kind < Work::Kind::copy) continue;
    timing.spans[one.span].beside_waiting +=
        (waited_until(one.time.end) - waited_until(one.time.begin)) / second;
  }
}

// Returns its seconds.
double remove_longest(std::vector<Gap>& gaps) {
  if (gaps.empty()) return 0;
  const auto longest =
      std::ranges::max_element(gaps, {}, [](const Gap& gap) { return gap.time.seconds(); });
  const double seconds = longest->time.seconds();
  gaps.erase(longest);
  return seconds;
}

// Takes the activity's spans. `without_evaluation` says that a long one was not loaded.
RankTiming time_rank(RankActivity& activity, Interval extent, const RankActivity* next,
                     bool without_evaluation, LostLead& lead) {
  const bool on_device = activity.timer == Timer::device;
  if (on_device && next != nullptr && next->timer == Timer::device)
    borrow_work(*next, extent.end, activity);
  std::vector<Work>& work = activity.work;
  std::ranges::stable_sort(work, {}, [](const Work& one) { return one.time.begin; });
  for (Work& one : work)
    one.time = {std::clamp(one.time.begin, extent.begin, extent.end),
                std::clamp(one.time.end, extent.begin, extent.end)};

  RankTiming timing{.rank_step = activity.rank_step,
                    .timer = activity.timer,
                    .clock_offset = activity.clock_offset / second,
                    .spans = std::move(activity.spans),
                    .kernels = std::move(activity.kernels)};
  std::vector<Gap> gaps = share_out(work, extent, timing);
  if (without_evaluation) timing.evaluation = remove_longest(gaps);
  for (const Span& span : timing.spans) timing.times.add(span.times);
  timing.times.other = std::max(0.0, extent.seconds() - timing.evaluation - timing.times.total());
  IdleTimes idle = explain_gaps(gaps, activity, lead);
  for (const auto& [key, seconds] : idle) {
    if (key.first == IdleCause::data_loading) timing.loading += seconds;
  }
  if (!on_device) return timing;
  find_overlap(work, timing);
  timing.idle = std::move(idle);
  for (const auto& [key, seconds] : timing.idle) timing.device.idle_for(key.first) += seconds;
  return timing;
}

struct LoadedStep {
  LoadedStep(const Run& run, const StepParts& parts, const LoadedStep* earlier)
      : step(load_step(run, parts, StepParts::training)), without_evaluation(parts.count() > 1) {
    const bool follows = earlier != nullptr && !earlier->ranks.empty();
    if (step.finished())
      ranks = read_activity(step, Causality(step), follows ? &earlier->ranks : nullptr);
  }

  Step step;
  bool without_evaluation;
  std::vector<RankActivity> ranks;
};

}  // namespace

void time_steps(const Run& run, const std::vector<int64_t>& steps,
                const std::function<void(const Step&, const std::vector<RankTiming>&)>& visit) {
  std::vector<History> histories(run.processes().size());
  const bool stays_open = run.header().recorded_by() == trace::RECORDED_BY_HOOKS;
  std::unique_ptr<LoadedStep> held;
  const auto finish = [&](const LoadedStep* next) {
    const int64_t number = held->step.number;
    const bool follows = next != nullptr && !next->ranks.empty() && next->step.number == number + 1;
    std::vector<RankTiming> timings;
    for (size_t t = 0; t < held->ranks.size(); ++t) {
      RankActivity& rank = held->ranks[t];
      if (!rank.extent) continue;
      History& history = histories[t];
      Interval extent =
          rank.timer == Timer::device ? extent_on_device(rank, number, history) : *rank.extent;
      if (stays_open && !held->without_evaluation)
        cut_tail(rank, number == run.steps().back(), history, extent);
      timings.push_back(time_rank(rank, extent, follows ? &next->ranks[t] : nullptr,
                                  held->without_evaluation, history.lead));
    }
    visit(held->step, timings);
    held.reset();
  };
  StepParts parts(-1);
  for (const int64_t number : steps) {
    parts = StepParts({&run}, number, &parts);
    auto next = std::make_unique<LoadedStep>(run, parts, held.get());
    if (held) finish(next.get());
    held = std::move(next);
    const auto on_cpu = [](const RankActivity& rank) { return rank.timer == Timer::cpu; };
    if (std::ranges::all_of(held->ranks, on_cpu)) finish(nullptr);
  }
  if (held) finish(nullptr);
}

}  // namespace rankscope::profile
