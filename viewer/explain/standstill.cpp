#include "viewer/explain/standstill.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "viewer/explain/clues.h"
#include "viewer/explain/queues.h"
#include "viewer/findings/phrases.h"

namespace rankscope::analysis {
namespace {

constexpr size_t most_details = 4;

void add_ranks(Ranks& to, const Ranks& more) {
  for (const int64_t rank : more) add_rank(to, rank);
}

std::string call_text(const Event& call) {
  const trace::Collective& collective = call.record->collective();
  // The number of a send is ours, and would match nothing in the job's log.
  const std::string what =
      !has_two_ends(collective)
          ? describe(collective)
          : fmt::format(
                "a {} rank {} in group {}",
                collective.kind() == trace::COLLECTIVE_KIND_SEND ? "send to" : "receive from",
                collective.peer(), collective.group());
  return fmt::format("{} at {}", what, call.record->site());
}

// Lower is more telling: a send or receive may have been posted long before it was needed.
std::pair<bool, uint64_t> lateness_of(const QueuedCall& wait) {
  return {has_two_ends(wait.meeting->collective()), wait.event.record->time_ns()};
}

// What all members must agree on. Where they may rightly differ in size, it is left out.
std::tuple<int, int, uint64_t> signature_of(const Event& event) {
  const trace::Collective& call = event.record->collective();
  switch (call.kind()) {
    case trace::COLLECTIVE_KIND_ALL_REDUCE:
    case trace::COLLECTIVE_KIND_REDUCE:
    case trace::COLLECTIVE_KIND_REDUCE_SCATTER:
      return {call.kind(), call.dtype(), call.send_count()};
    case trace::COLLECTIVE_KIND_ALL_GATHER:
    case trace::COLLECTIVE_KIND_BROADCAST:
      return {call.kind(), call.dtype(), call.receive_count()};
    case trace::COLLECTIVE_KIND_RECEIVE:
      return {trace::COLLECTIVE_KIND_SEND, 0, 0};
    default:
      return {call.kind(), 0, 0};
  }
}

Finding describe_mismatch(const Meeting& meeting) {
  std::map<std::tuple<int, int, uint64_t>, std::vector<Event>> by_signature;
  for (const Event& call : meeting.calls) by_signature[signature_of(call)].push_back(call);
  std::vector<std::vector<Event>> camps;
  for (auto& [signature, camp] : by_signature) camps.push_back(std::move(camp));
  std::ranges::stable_sort(camps, std::greater(), &std::vector<Event>::size);
  const trace::Collective& usual = camps[0][0].record->collective();
  const trace::Collective& odd = camps[1][0].record->collective();
  Finding finding{
      .kind = Kind::collective_mismatch,
      .ranks = without(ranks_of(meeting.calls), ranks_of(camps[0])),
      .place = place_of(*camps[1][0].record),
      .evidence = {{"group", odd.group()}, {"sequence", static_cast<int64_t>(odd.sequence())}}};
  finding.message = fmt::format("Members of group {} {} its call {}", odd.group(),
                                usual.kind() != odd.kind()     ? "make different collectives as"
                                : usual.dtype() != odd.dtype() ? "give different dtypes to"
                                                               : "give different sizes to",
                                odd.sequence());
  std::vector<std::string> calls;
  for (const auto& camp : camps)
    calls.push_back(fmt::format("{}: {}", name_ranks(ranks_of(camp)), call_text(camp[0])));
  finding.evidence.emplace_back("calls", calls);
  calls.resize(std::min(calls.size(), most_details));
  finding.details = std::move(calls);
  finding.advice =
      "Look for a branch, shape or dtype that depends on the rank or its data, there or just "
      "before: a skipped or extra call shifts all later ones.";
  if (camps[0].size() == camps[1].size()) {
    leave_open(finding, ranks_of(meeting.calls));
  } else {
    finding.victims = without(meeting.members, finding.ranks);
  }
  return finding;
}

std::optional<Finding> find_mismatch(const Queues& queues) {
  std::map<std::string, const Meeting*> first_of_group;
  for (const auto& [key, meeting] : queues.meetings()) {
    const auto differs = [&](const Event& call) {
      return signature_of(call) != signature_of(meeting.calls.front());
    };
    if (meeting.open && std::ranges::any_of(meeting.calls, differs))
      first_of_group.try_emplace(meeting.collective().group(), &meeting);
  }
  if (first_of_group.empty()) return std::nullopt;
  const auto earliest = std::ranges::min_element(first_of_group, {}, [](const auto& entry) {
    return entry.second->calls.front().record->time_ns();
  });
  return describe_mismatch(*earliest->second);
}

class Standstill {
 public:
  Standstill(const Run& run, const Queues& queues) : run_(run), queues_(queues) {
    for (const auto& [rank, queue] : queues.by_rank()) {
      if (!queue.waits.empty()) waiting_.push_back(rank);
      for (const QueuedCall& wait : queue.waits) {
        for (const int64_t other : wait.meeting->absent) {
          const auto [known, added] = awaited_.try_emplace(other, &wait);
          if (lateness_of(wait) < lateness_of(*known->second)) known->second = &wait;
        }
        if (wait.meeting->absent.empty()) add_ranks(lost_, wait.meeting->unknown);
        if (wait.pending && is_overtaken(*wait.meeting)) overtaken_.try_emplace(rank, &wait);
      }
    }
  }

  [[nodiscard]] Finding judge() const {
    if (!queues_.dumped_early().empty()) return out_of_step(queues_.dumped_early());
    if (waiting_.empty()) return at_rest();
    Ranks silent;
    Ranks doubtful;
    for (const auto& [rank, wait] : awaited_) {
      const Queue& queue = queues_.by_rank().at(rank);
      if (queue.waits.empty()) (may_have_given_up(queue) ? doubtful : silent).push_back(rank);
    }
    // A rank that timed out stops there. One that is several finished calls ahead did not.
    const auto ran_on = [](const auto& entry) {
      const std::vector<QueuedCall>& waits = entry.second.waits;
      return waits.size() > 1 && std::ranges::none_of(waits, &QueuedCall::pending);
    };
    if (!awaited_.empty() && std::ranges::any_of(queues_.by_rank(), ran_on))
      return out_of_step(awaited_ranks());
    if (!silent.empty() || !overtaken_.empty()) return blame(silent);
    if (!lost_.empty() || !doubtful.empty()) return without_witness(doubtful);
    return without_culprit();
  }

 private:
  // Peers got through a call that needs this rank, so nobody keeps it waiting there. A member that
  // dies within a call can leave several others in it, but then none gets through the next.
  static bool is_overtaken(const Meeting& meeting) {
    if (meeting.finished.empty() || !meeting.absent.empty()) return false;
    const trace::CollectiveKind kind = meeting.collective().kind();
    const bool alone = meeting.finished.size() + 1 == meeting.members.size();
    return needs_every_member(kind) ? alone || meeting.left_behind
                                    : alone && kind == trace::COLLECTIVE_KIND_ALL_TO_ALL;
  }

  // Its last call may have timed out on a member that left no dump. Or it was its group's first,
  // so that a member who never came is not even known to be one.
  [[nodiscard]] bool may_have_given_up(const Queue& queue) const {
    const Meeting* last = queue.unconfirmed.meeting;
    return last != nullptr &&
           (!last->unknown.empty() ||
            (last->collective().sequence() <= 1 && std::ssize(last->members) < run_.world_size()));
  }

  [[nodiscard]] Ranks awaited_ranks() const {
    Ranks ranks;
    for (const auto& [rank, wait] : awaited_) ranks.push_back(rank);
    return ranks;
  }

  [[nodiscard]] Finding hang(std::string message, std::string advice) const {
    Finding finding{.kind = Kind::hang,
                    .confidence = Confidence::likely,
                    .place = place_of(*queues_.by_rank().at(waiting_[0]).waits[0].event.record),
                    .message = std::move(message),
                    .advice = std::move(advice)};
    std::map<std::pair<std::string, Ranks>, Ranks> heads;
    for (const int64_t rank : waiting_) {
      const std::vector<QueuedCall>& waits = queues_.by_rank().at(rank).waits;
      const auto lacking = std::ranges::find_if(
          waits, [](const QueuedCall& wait) { return !wait.meeting->absent.empty(); });
      const QueuedCall& wait = lacking != waits.end() ? *lacking : waits.front();
      heads[{call_text(wait.event), wait.meeting->absent}].push_back(rank);
    }
    std::vector<std::string> waits;
    for (const auto& [head, ranks] : heads) {
      waits.push_back(fmt::format("Waiting{}: {}, in {}.",
                                  head.second.empty() ? "" : " for " + name_ranks(head.second),
                                  name_ranks(ranks), head.first));
    }
    finding.evidence.emplace_back("waits", waits);
    waits.resize(std::min(waits.size(), most_details));
    finding.details = std::move(waits);
    return finding;
  }

  [[nodiscard]] Finding blame(const Ranks& silent) const {
    Finding finding = hang("", "");
    finding.details.clear();
    std::set<const Meeting*> missed;
    std::vector<std::string> causes;
    std::vector<std::string> advice;
    for (const int64_t rank : silent) {
      const QueuedCall& wait = *awaited_.at(rank);
      if (!missed.insert(wait.meeting).second || missed.size() > most_details) continue;
      const Ranks& absent = wait.meeting->absent;
      finding.place = place_of(*wait.event.record);
      finding.details.push_back(fmt::format(
          "Entered by {}, but never by {}: {}.", name_ranks(ranks_of(wait.meeting->calls)),
          name_ranks(without(absent, without(absent, silent))), call_text(wait.event)));
    }
    if (!silent.empty()) {
      causes.push_back(fmt::format("{} stopped calling collectives", name_ranks(silent)));
      finding.evidence.emplace_back("silent_ranks", silent);
      advice.push_back(fmt::format(
          "Read the log of {}, or take a stack there: look for an exception, a lock, a data loader "
          "or a branch that skips the call.",
          name_ranks(silent)));
    }
    Ranks stalled;
    for (const auto& [rank, wait] : overtaken_) {
      stalled.push_back(rank);
      if (stalled.size() > most_details) continue;
      if (stalled.size() == 1) finding.place = place_of(*wait->event.record);
      finding.details.push_back(fmt::format("Completed by {}, but never by rank {}: {}.",
                                            name_ranks(wait->meeting->finished), rank,
                                            call_text(wait->event)));
    }
    if (!stalled.empty()) {
      causes.push_back(
          fmt::format("{} stopped completing calls that peers completed", name_ranks(stalled)));
      finding.evidence.emplace_back("stalled_ranks", stalled);
      advice.push_back(fmt::format(
          "Look for a device error on {}: in the job's log, and as an Xid in the kernel's.",
          name_ranks(stalled)));
    }
    finding.ranks = silent;
    add_ranks(finding.ranks, stalled);
    finding.victims = without(waiting_, finding.ranks);
    finding.message = fmt::format("{}, and the others wait", fmt::join(causes, "; "));
    finding.message.front() = 'R';
    finding.advice =
        fmt::format("{} The ranks that wait are not at fault.", fmt::join(advice, " "));
    return finding;
  }

  [[nodiscard]] Finding without_witness(Ranks candidates) const {
    // With many dumps missing, they were more likely not collected than not written.
    const int64_t missing = run_.world_size() - std::ssize(run_.ranks());
    const bool few = run_.ranks().size() > 1 && (missing == 1 || 8 * missing <= run_.world_size());
    if (few && !lost_.empty()) {
      Finding finding =
          hang(fmt::format("The others wait only for {}, which left no dump", name_ranks(lost_)),
               "A rank that crashes, is killed or loses its host writes none. Read its log.");
      finding.ranks = lost_;
      finding.victims = waiting_;
      return finding;
    }
    Finding finding = hang("Ranks wait, and the dumps do not show who waits for nobody",
                           "Put every rank's dump in one folder, and read the candidates' logs.");
    finding.confidence = Confidence::unknown;
    if (candidates.empty()) finding.severity = Severity::warning;
    add_ranks(candidates, lost_);
    for (const auto& [rank, wait] : awaited_) add_ranks(candidates, wait->meeting->unknown);
    for (const int64_t rank : Ranks(candidates)) {
      const auto queue = queues_.by_rank().find(rank);
      if (queue != queues_.by_rank().end())
        add_ranks(candidates, queue->second.unconfirmed.meeting->unknown);
    }
    finding.details.push_back(fmt::format("The candidates are {}.", name_ranks(candidates)));
    leave_open(finding, candidates);
    return finding;
  }

  // Two ranks have both of two calls queued, and each has the other's first.
  [[nodiscard]] bool orders_cross() const {
    for (const int64_t rank : waiting_) {
      const std::vector<QueuedCall>& waits = queues_.by_rank().at(rank).waits;
      for (const Event& call : waits[0].meeting->calls) {
        const std::vector<QueuedCall>& theirs = queues_.by_rank().at(call.rank()).waits;
        const auto holds = [](const std::vector<QueuedCall>& queue, const QueuedCall& wait) {
          return needs_every_member(wait.meeting->collective().kind()) &&
                 std::ranges::find(queue, wait.meeting, &QueuedCall::meeting) != queue.end();
        };
        if (!theirs.empty() && theirs[0].meeting != waits[0].meeting && holds(waits, theirs[0]) &&
            holds(theirs, waits[0]))
          return true;
      }
    }
    return false;
  }

  [[nodiscard]] Finding without_culprit() const {
    const bool cycle = !awaited_.empty() || orders_cross();
    Finding finding =
        cycle ? hang("Ranks wait for each other in different collectives",
                     "Make all ranks call their groups' collectives in the same order.")
              : hang("Every member has entered the calls that are unfinished",
                     "If the job was hanging, suspect the network or a device. Dumps of a running "
                     "job look the same.");
    if (!cycle) finding.severity = Severity::warning;
    Ranks candidates = awaited_ranks();
    std::erase_if(candidates, [&](int64_t rank) { return lateness_of(*awaited_.at(rank)).first; });
    if (candidates.empty()) candidates = awaited_.empty() ? waiting_ : awaited_ranks();
    if (cycle) finding.details.push_back(fmt::format("Look first at {}.", name_ranks(candidates)));
    leave_open(finding, candidates);
    return finding;
  }

  static Finding out_of_step(const Ranks& behind) {
    return {.kind = Kind::damaged_trace,
            .severity = Severity::warning,
            .message = fmt::format("The dumps are not of one moment: that of {} is older",
                                   name_ranks(behind)),
            .details = {"Others finished calls with it that its own dump does not have yet."},
            .evidence = {{"affected_ranks", behind}},
            .advice = "Dump all ranks while the job hangs, into an empty folder."};
  }

  [[nodiscard]] Finding at_rest() const {
    Ranks candidates;
    for (const auto& [rank, queue] : queues_.by_rank()) {
      if (queue.unconfirmed.meeting != nullptr)
        add_ranks(candidates, queue.unconfirmed.meeting->unknown);
    }
    if (!candidates.empty()) {
      return {.kind = Kind::damaged_trace,
              .severity = Severity::warning,
              .message = fmt::format("The last calls may have failed for want of {}, which left no "
                                     "dump; these dumps do not say how a call ended",
                                     name_ranks(candidates)),
              .evidence = {{"candidate_ranks", candidates}},
              .advice = fmt::format("Read the log of {}.", name_ranks(candidates))};
    }
    return {.kind = Kind::damaged_trace,
            .severity = Severity::warning,
            .message = "No rank is waiting in a collective, and the calls that they made match",
            .advice = "If the job failed, its log or `rankscope record` can say why."};
  }

  const Run& run_;
  const Queues& queues_;
  Ranks waiting_;
  // By rank: the first call at which it is awaited, and its first that peers have completed.
  std::map<int64_t, const QueuedCall*> awaited_;
  std::map<int64_t, const QueuedCall*> overtaken_;
  // Ranks without a dump, in calls that lack nobody else.
  Ranks lost_;
};

}  // namespace

Finding examine_standstill(const Run& run) {
  const Queues queues(run);
  if (auto mismatch = find_mismatch(queues)) return std::move(*mismatch);
  return Standstill(run, queues).judge();
}

}  // namespace rankscope::analysis
