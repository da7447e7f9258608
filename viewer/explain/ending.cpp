#include "viewer/explain/ending.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <utility>

#include "formats/trace/conventions.h"
#include "viewer/explain/process_ends.h"
#include "viewer/findings/phrases.h"
#include "viewer/model/collectives/blame.h"

namespace rankscope::analysis {
namespace {

using Ends = std::vector<const ProcessEnd*>;

// With no timeout to go by, ranks that have waited this long for a silent one count as hanging.
constexpr double hang_seconds = 2;
// The same for ranks that all sit in an operation, with nobody waiting.
constexpr double lone_hang_seconds = 5;

Ends select(const Ends& ends, const std::function<bool(const ProcessEnd&)>& wanted) {
  Ends chosen;
  for (const ProcessEnd* end : ends) {
    if (wanted(*end)) chosen.push_back(end);
  }
  return chosen;
}

Ends with_ranks(const Ends& ends, const Ranks& ranks) {
  return select(ends, [&](const ProcessEnd& end) { return has_rank(ranks, end.rank); });
}

Ranks ranks_of(const Ends& ends) {
  Ranks ranks;
  for (const ProcessEnd* end : ends) add_rank(ranks, end->rank);
  return ranks;
}

std::string signal_name(uint32_t signal) {
  constexpr std::pair<int, std::string_view> names[] = {
      {SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"}, {SIGILL, "SIGILL"},
      {SIGABRT, "SIGABRT"}, {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGQUIT, "SIGQUIT"},
      {SIGHUP, "SIGHUP"},   {SIGKILL, "SIGKILL"}};
  for (const auto& [number, name] : names) {
    if (static_cast<uint32_t>(number) == signal) return std::string(name);
  }
  return fmt::format("signal {}", signal);
}

// Where the path within an installed Python package begins; 0 for any other file.
size_t package_start(std::string_view file) {
  constexpr std::string_view folder = "-packages/";
  const size_t at = file.rfind(folder);
  return at == std::string_view::npos ? 0 : at + folder.size();
}

std::string describe_frame(const trace::Frame& frame, size_t path_start) {
  const std::string& file = frame.file();
  const std::string at =
      frame.line() != 0 ? fmt::format("{}:{}", file.substr(path_start), frame.line())
                        : fmt::format("{}+{:#x}", file.substr(file.rfind('/') + 1), frame.offset());
  return frame.function().empty() ? at : fmt::format("{} ({})", frame.function(), at);
}

// Words the finding for each way in which a run can end.
class EndingWriter {
 public:
  EndingWriter(const Run& run, Ends stopped, const WaitGraph& graph)
      : run_(run), stopped_(std::move(stopped)), graph_(graph) {}

  [[nodiscard]] Finding death(Ends dead) const {
    // Those that died of the same thing in the same place; the earliest first.
    std::ranges::stable_sort(dead, {}, [](const ProcessEnd* end) {
      return std::pair(end->death->step(), end->seen_until_ns);
    });
    const ProcessEnd& first = *dead.front();
    const trace::Death& death = first.death->death();
    std::erase_if(dead, [&](const ProcessEnd* end) {
      return end->death->death().kind() != death.kind() ||
             end->death->death().signal() != death.signal() || doing(*end) != doing(first);
    });
    Finding finding = about(dead, Kind::crash);
    if (death.kind() == trace::DEATH_KIND_SIGNAL) {
      finding.message = fmt::format("{} died of {} {}", who(finding.ranks),
                                    signal_name(death.signal()), doing(first));
      finding.evidence.emplace_back("signal", signal_name(death.signal()));
      if (death.fault_address() != 0)
        finding.evidence.emplace_back("address", fmt::format("{:#x}", death.fault_address()));
      finding.advice =
          "Run that sample again under a debugger or a sanitizer. Memory may have been damaged "
          "before this operation.";
    } else if (death.kind() == trace::DEATH_KIND_OUT_OF_MEMORY) {
      finding.kind = Kind::out_of_memory;
      finding.message = fmt::format("{} ran out of memory {}: {}", who(finding.ranks), doing(first),
                                    death.message());
      finding.advice =
          "Use a smaller microbatch, recomputation or more model parallelism. `rankscope profile` "
          "shows whether memory grew over the steps.";
    } else {
      finding.kind = Kind::exception;
      finding.message =
          fmt::format("{} failed {}: {}", who(finding.ranks), doing(first), death.message());
      finding.advice = finding.victims.empty()
                           ? "Start from that message, at the place where it was raised."
                           : "The other ranks' errors only follow from this one.";
    }
    add_backtrace(death, finding);
    return finding;
  }

  [[nodiscard]] Finding kill(const Ends& killed) const {
    Finding finding = about(killed, Kind::crash);
    finding.message = fmt::format("{} vanished {}, with no time to record why", who(finding.ranks),
                                  doing(*killed.front()));
    finding.details.emplace_back(
        "SIGKILL does that; so does a direct exit, a frozen process or the loss of its host.");
    finding.evidence.emplace_back("signal", std::string("SIGKILL"));
    finding.confidence = Confidence::likely;
    finding.advice = fmt::format(
        "Look for the out-of-memory killer in the kernel log of {}, and for the scheduler's "
        "limits.",
        killed.front()->process->header.host());
    return finding;
  }

  [[nodiscard]] Finding hang(const Ends& silent, const Ends& waiting) const {
    Finding finding = about(silent, Kind::hang);
    const ProcessEnd& first = *silent.front();
    const bool left = first.process->close && !first.death;
    finding.message =
        left ? fmt::format("{} exited while others still waited for it", who(finding.ranks))
             : fmt::format("{} got stuck {}{}", who(finding.ranks), doing(first),
                           waiting.empty() ? "" : ", and the others wait");
    if (!left)
      finding.details.push_back(
          fmt::format("It recorded nothing for {}.", seconds_text(first.idle_seconds())));
    add_waits(finding);
    if (std::ranges::none_of(waiting, &ProcessEnd::timed_out))
      finding.confidence = Confidence::likely;
    finding.advice = left ? "Make all ranks run the same number of steps."
                          : fmt::format(
                                "Take a stack of process {} on {} while it hangs. The ranks that "
                                "wait are not at fault.",
                                first.process->header.pid(), first.process->header.host());
    return finding;
  }

  [[nodiscard]] Finding deadlock(const Ends& waiting) const {
    const bool cycle = !graph_.awaited().empty();
    Finding finding{.kind = Kind::hang,
                    .confidence = Confidence::likely,
                    .place = place_of(*waiting.front()->calls.front().record)};
    finding.message = cycle ? "Ranks wait for each other in different collectives"
                            : "Every member entered a collective that never finished";
    leave_open(finding, graph_.waiting());
    add_waits(finding);
    finding.advice = cycle
                         ? "Make all ranks call their groups' collectives in the same order."
                         : "The calls match, so suspect the network, a device or a frozen process.";
    return finding;
  }

  [[nodiscard]] Finding stop_from_outside(const Ends& signalled) const {
    Finding finding{
        .kind = Kind::crash, .confidence = Confidence::likely, .victims = ranks_of(stopped_)};
    if (signalled.front()->work)
      finding.place.step = place_of(*signalled.front()->work.record).step;
    const std::string signal = signalled.front()->death
                                   ? signal_name(signalled.front()->death->death().signal())
                                   : "SIGKILL";
    finding.message =
        fmt::format("The job was stopped from outside by {} while it was making progress", signal);
    finding.evidence.emplace_back("signal", signal);
    finding.advice =
        "No rank failed. Check the scheduler's time and memory limits, and who else could have "
        "stopped it.";
    return finding;
  }

  [[nodiscard]] Finding bare_exit(const Ends& exited) const {
    Finding finding = about(exited, Kind::exception);
    finding.confidence = Confidence::unknown;
    finding.message = fmt::format("The run exited with code {}, and the trace does not show why",
                                  exited.front()->process->close->exit_code());
    leave_open(finding, finding.ranks);
    finding.victims.clear();
    finding.advice = "Read the job's log.";
    return finding;
  }

 private:
  [[nodiscard]] std::string who(const Ranks& ranks) const {
    std::string text = run_.describe_ranks(ranks);
    text.front() = 'R';
    return text;
  }

  [[nodiscard]] Finding about(const Ends& culprits, Kind kind) const {
    Finding finding{.kind = kind, .ranks = ranks_of(culprits)};
    finding.victims = without(ranks_of(stopped_), finding.ranks);
    const ProcessEnd& first = *culprits.front();
    if (!first.work) {
      if (first.death) finding.place = place_of(*first.death);
      return finding;
    }
    finding.place = place_of(*first.work.record);
    finding.place.tensor.clear();
    if (is_between_steps(first)) {
      finding.place = {.step = finding.place.step, .site = trace::script_site};
      return finding;
    }
    const Record* tokens =
        first.work.rank_step->latest_tensor(trace::tensor_names::tokens, *first.work.record);
    if (tokens == nullptr || !has_tokens(tokens->tensor().placement())) return finding;
    const std::vector<int64_t> samples = coverage_of(tokens->tensor().placement()).samples;
    const trace::Fingerprint& print = tokens->tensor().fingerprint();
    finding.details.push_back(fmt::format(
        "It was working on {} of the step's batch: {} and {} of padding on this rank.",
        numbered("sample", samples), counted(static_cast<int64_t>(print.count()), "token"),
        with_commas(static_cast<int64_t>(print.padding_count()))));
    finding.evidence.emplace_back("samples", samples);
    return finding;
  }

  static void add_backtrace(const trace::Death& death, Finding& finding) {
    std::vector<std::string> frames;
    std::vector<std::string> shown;
    bool own_shown = false;
    for (const trace::Frame& frame : death.frames()) {
      frames.push_back(describe_frame(frame, 0));
      const size_t start = package_start(frame.file());
      // The innermost few, and however far out it is, the first line of the user's own.
      const bool own = start == 0 && frame.file().ends_with(".py");
      if (frames.size() > 4 && (own_shown || !own)) continue;
      if (shown.size() + 1 < frames.size()) shown.emplace_back("...");
      shown.push_back(describe_frame(frame, start));
      own_shown = own_shown || own;
    }
    if (frames.empty()) return;
    finding.evidence.emplace_back("backtrace", frames);
    finding.details.push_back(fmt::format("Backtrace: {}", fmt::join(shown, " < ")));
  }

  // The details show only waits for the ranks at fault.
  void add_waits(Finding& finding) const {
    std::vector<std::string> all;
    size_t shown = 0;
    for (const auto& [absent, text] : graph_.describe()) {
      all.push_back(text);
      const bool for_culprit = finding.ranks.empty() || without(absent, finding.ranks) != absent;
      if (for_culprit && shown++ < 3) finding.details.push_back(text);
    }
    finding.evidence.emplace_back("waits", all);
  }

  const Run& run_;
  Ends stopped_;
  const WaitGraph& graph_;
};

// Other ranks with an open call may have lost their last records, so their waits are only possible.
WaitGraph wait_graph(const Ends& everyone, const Ends& waiting) {
  WaitGraph graph;
  for (const ProcessEnd* end : everyone) {
    if (!end->calls.empty()) graph.add_possible_wait(end->rank);
  }
  for (const ProcessEnd* end : waiting) {
    const Record& call = *end->calls.back().record;
    graph.add_wait(end->rank, end->awaited,
                   fmt::format("{} at {}", describe(call.collective()), call.site()));
  }
  return graph;
}

std::optional<Finding> find_failure(const Run& run, const Ends& everyone, const Ends& stopped) {
  const Ends waiting = select(stopped, [](const ProcessEnd& end) { return !end.calls.empty(); });
  const WaitGraph graph = wait_graph(everyone, waiting);
  const EndingWriter writer(run, stopped, graph);
  if (const Ends dead = select(stopped, died_by_itself); !dead.empty()) return writer.death(dead);

  const Ends silent = with_ranks(everyone, graph.sinks().certain);
  const bool timed_out = std::ranges::any_of(waiting, &ProcessEnd::timed_out);
  const bool waited_long = std::ranges::any_of(
      waiting, [](const ProcessEnd* end) { return end->idle_seconds() > hang_seconds; });
  // A rank that lived on long after its last record was stuck there. It did not die there.
  const Ends stuck = select(silent, [&](const ProcessEnd& end) {
    return ended_well(*end.process) || end.idle_seconds() > hang_seconds ||
           (timed_out && (end.idle_seconds() > 0.3 || !vanished(end)));
  });
  if (!stuck.empty() && (timed_out || waited_long)) return writer.hang(stuck, waiting);

  const Ends lone = select(stopped, [](const ProcessEnd& end) {
    return end.calls.empty() && end.inside_work && end.idle_seconds() > lone_hang_seconds;
  });
  if (lone.size() == stopped.size()) return writer.hang(lone, {});

  // A launcher gives the survivors a signal first, and kills only those too slow to die of it.
  Ends gone = select(stopped, [&](const ProcessEnd& end) { return vanished(end) && !end.alive; });
  // A kill from outside catches the ranks wherever they happen to be.
  const bool all_at_once =
      gone.size() == everyone.size() && std::ranges::any_of(gone, [&](const ProcessEnd* end) {
        return !end->calls.empty() || doing(*end) != doing(*gone.front());
      });
  if (const Ends blocking =
          select(gone, [&](const ProcessEnd& end) { return end.awaited.empty(); });
      !blocking.empty())
    gone = blocking;
  const auto by_time = [](const ProcessEnd* end) { return end->seen_until_ns; };
  // After a time-out, only a rank that fell silent well before it can be its cause.
  if (const Ends late = select(waiting, &ProcessEnd::timed_out); !late.empty()) {
    const uint64_t timeout = std::ranges::min(late, {}, by_time)->seen_until_ns;
    gone = select(gone,
                  [&](const ProcessEnd& end) { return end.seen_until_ns + 500'000'000 < timeout; });
  }
  if (!gone.empty() && !(all_at_once && !waited_long)) {
    const uint64_t first = std::ranges::min(gone, {}, by_time)->seen_until_ns;
    return writer.kill(select(
        gone, [&](const ProcessEnd& end) { return end.seen_until_ns < first + 200'000'000; }));
  }
  if (timed_out || waited_long)
    return silent.empty() ? writer.deadlock(waiting) : writer.hang(silent, waiting);

  if (const Ends signalled = select(stopped, was_asked_to_stop); !signalled.empty())
    return writer.stop_from_outside(signalled);
  if (!gone.empty()) return writer.stop_from_outside(gone);
  const Ends exited =
      select(stopped, [](const ProcessEnd& end) { return end.process->close.has_value(); });
  if (!exited.empty()) return writer.bare_exit(exited);
  return std::nullopt;
}

// The rank at fault may be one whose end the trace does not show. Those that only waited for it, or
// failed in a collective with it, are then no cause.
void weigh_unseen_ends(const Run& run, const Ends& stopped, const Ends& observed,
                       Finding& finding) {
  Ranks unseen = without(ranks_of(stopped), ranks_of(observed));
  add_ranks(unseen, run.missing_ranks());
  if (unseen.empty()) return;
  const Ends blamed = with_ranks(stopped, finding.ranks);
  if (without(finding.ranks, unseen) != finding.ranks) {
    finding.confidence = std::max(finding.confidence, Confidence::likely);
    finding.details.emplace_back("Its last records are missing, so it may have got further.");
    return;
  }
  const bool on_its_own =
      blamed.size() < finding.ranks.size() || finding.kind == Kind::out_of_memory ||
      std::ranges::any_of(blamed, [](const ProcessEnd* end) { return end->calls.empty(); });
  if (on_its_own) return;
  finding.details.insert(finding.details.begin(),
                         fmt::format("Taken alone, the other ranks suggest: {}.", finding.message));
  finding.message = fmt::format("The trace does not show how {} ended, which may be the cause",
                                name_ranks(unseen));
  finding.confidence = Confidence::unknown;
  finding.victims.clear();
  finding.advice = fmt::format(
      "Read the log of {}, and copy all files of the trace from every host, with the .ring files.",
      name_ranks(unseen));
  add_ranks(unseen, finding.ranks);
  leave_open(finding, unseen);
}

}  // namespace

Ending examine_ending(const Run& run) {
  std::map<int64_t, StepView> views;
  const std::vector<ProcessEnd> ends = find_process_ends(run, views);
  Ends everyone;
  for (const ProcessEnd& end : ends) everyone.push_back(&end);
  const Ends stopped =
      select(everyone, [](const ProcessEnd& end) { return !ended_well(*end.process); });
  Ending ending{.stopped = ranks_of(stopped)};
  ending.interrupted = std::ranges::any_of(everyone, [](const ProcessEnd* end) {
    return end->process->close && end->process->close->interrupted();
  });
  if (stopped.empty()) return ending;

  // Without its ring, a trace that merely lost its tail looks just like a kill.
  const Ends observed = select(stopped, [](const ProcessEnd& end) {
    return !vanished(end) || end.process->heartbeat_unix_ns != 0;
  });
  if (!observed.empty()) ending.failure = find_failure(run, everyone, observed);
  if (ending.failure) {
    weigh_unseen_ends(run, stopped, observed, *ending.failure);
    return ending;
  }
  const bool running = std::ranges::any_of(stopped, &ProcessEnd::alive);
  ending.gap = lack_of_evidence(
      running ? "The job is still running"
              : fmt::format("The trace does not show how {} ended", name_ranks(ending.stopped)),
      running ? "Ask again later." : "Copy the whole folder, with its .ring files.");
  return ending;
}

}  // namespace rankscope::analysis
