// A rank that times out is a victim. The culprit, if the log shows one, is whoever did not.
#include <absl/strings/str_split.h>
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/logs/suspects.h"
#include "viewer/model/collectives/blame.h"
#include "viewer/model/collectives/calls.h"

namespace rankscope::logs {
namespace {

using namespace analysis;

constexpr size_t most_sides = 4;

bool is_default_group(const Sighting& sighting) {
  return StrContains(sighting.field("group"), "default_pg") ||
         (sighting.field("group").empty() && sighting.field("local_group") == "0");
}

Sightings lasting(const LoggedJob& job, Role role) {
  Sightings found = job.with_role(role, role);
  std::erase_if(found, [&](const Sighting* sighting) { return job.survived(*sighting); });
  return found;
}

// The ranks that made each call.
using Sides = std::map<std::string, Ranks>;

// Blames those who differ from a majority.
void compare_sides(const LoggedJob& job, const Sides& sides, std::string_view noun,
                   Suspect& suspect) {
  Finding& finding = suspect.finding;
  Ranks all;
  std::vector<Ranks> callers;
  for (const auto& [call, ranks] : sides) {
    if (callers.size() < most_sides)
      finding.details.push_back(fmt::format("{}: {}", numbered(noun, ranks), call));
    add_ranks(all, callers.emplace_back(ranks));
  }
  finding.kind = Kind::collective_mismatch;
  finding.advice = job.fill("Find the call where the ranks part, and its site: {record}");
  suspect.unknown = "Where in the program the ranks parted.";
  if (noun != "rank" || sides.empty()) return;
  if (const Ranks outvoted = outvoted_ranks(callers); !outvoted.empty()) {
    finding.ranks = outvoted;
  } else {
    add_candidates(suspect.finding, all);
    suspect.unknown = "Which side is wrong, since neither is a majority.";
  }
}

class Waits {
 public:
  explicit Waits(const LoggedJob& job) : job_(job), all_(lasting(job, Role::waiting)) {
    for (const Sighting* sighting : all_) {
      const auto rank = job.rank_of(*sighting);
      const auto member = sighting->number("member");
      if ((rank && member && rank != member) ||
          (!rank && !sighting->field("local_group").empty() && !is_default_group(*sighting)))
        one_group_ = false;
    }
    const Ranks missed_barrier = named_absent();
    for (const Sighting* sighting : all_) {
      const auto rank = rank_of(*sighting);
      if (sighting->rule->name == "nccl-dump" && sighting->field("own").empty()) {
        if (sighting->number("sender") < 100'000'000 && sighting->number("sender"))
          graph_.add_wait(*sighting->number("sender"));
        if (rank) told_.emplace(*rank, sighting);
      } else if (rank) {
        // A rank that came to the barrier too late then waits in it for peers that have given up.
        if (sighting->rule->name == "monitored-barrier" && has_rank(missed_barrier, *rank))
          continue;
        graph_.add_wait(*rank);
        if (sighting->rule->name == "nccl-progress") progress_.emplace(*rank, sighting);
      }
    }
    // A rank may be waiting too if it has a collective in flight, or lost a peer in one.
    for (const auto& [rank, line] : told_) {
      const int64_t completed = line->number("completed").value_or(-1);
      if (completed >= 0 && line->number("enqueued") > completed) graph_.add_possible_wait(rank);
    }
    for (const int64_t rank : job.ranks_of(lasting(job, Role::lost_peer))) {
      if (!told_.contains(rank)) graph_.add_possible_wait(rank);
    }
  }

  [[nodiscard]] std::vector<Suspect> judge() const {
    if (all_.empty()) return {};
    // The most telling kind of line goes first.
    Sightings lead = all_;
    for (const char* rule : {"gloo-timeout", "nccl-progress", "nccl-timeout"}) {
      if (job_.saw(rule)) lead = job_.of(rule);
    }
    Suspect suspect = suspect_of(job_, lead);
    suspect.sightings = all_;
    Finding& finding = suspect.finding;
    finding.ranks.clear();
    finding.victims = graph_.waiting();
    finding.confidence = Confidence::likely;
    if (!find_mismatch(suspect)) find_absent(*lead.front(), suspect);
    return {suspect};
  }

 private:
  // A number within a group is a global rank only if that group is the whole job.
  [[nodiscard]] std::optional<int64_t> rank_of(const Sighting& sighting) const {
    if (const auto rank = job_.rank_of(sighting)) return rank;
    const auto member = sighting.number("member");
    return (one_group_ || is_default_group(sighting)) && member < 100'000'000 ? member
                                                                              : std::nullopt;
  }

  // Sequence numbers count within a group, so nothing is compared across groups.
  [[nodiscard]] std::optional<std::string> group_of(int64_t rank) const {
    const auto found = progress_.find(rank);
    if (found != progress_.end() && !found->second->field("group").empty())
      return std::string(found->second->field("group"));
    if (!one_group_) return std::nullopt;
    return std::string(found != progress_.end() ? found->second->field("local_group") : "");
  }

  bool find_mismatch(Suspect& suspect) const {
    std::map<std::pair<std::string, int64_t>, Sides> calls;  // by group and sequence number
    std::map<Signature, std::string> texts;  // one for each signature, however lines spell it
    for (const Sighting* sighting : job_.of("nccl-timeout")) {
      const auto rank = rank_of(*sighting);
      const auto group = rank ? group_of(*rank) : std::nullopt;
      const trace::CollectiveKind kind = collective_named(sighting->field("operation"));
      // Sends, receives and batches of them are numbered apart from the group's collectives.
      if (!group || !sighting->number("sequence") || is_point_to_point(kind) ||
          kind == trace::COLLECTIVE_KIND_OTHER)
        continue;
      const auto count = static_cast<uint64_t>(sighting->number("elements").value_or(0));
      const Signature signature = signature_of({.kind = kind,
                                                .send_count = count,
                                                .receive_count = count,
                                                .source = CallSource::pytorch});
      const auto text =
          texts
              .try_emplace(signature, job_.fill(signature.count == count
                                                    ? "{operation}<< of {elements} elements>>"
                                                    : "{operation}",
                                                sighting))
              .first;
      add_rank(calls[{*group, *sighting->number("sequence")}][text->second], *rank);
    }
    for (const auto& [call, sides] : calls) {
      if (sides.size() < 2) continue;
      suspect.finding.message =
          fmt::format("Ranks made different calls as collective {} of one group", call.second);
      compare_sides(job_, sides, "rank", suspect);
      return true;
    }
    return false;
  }

  // Ranks that were told of the time-out, and had not reached that collective in its own group.
  Ranks find_behind(Suspect& suspect) const {
    std::optional<int64_t> awaited;
    for (const auto& [rank, line] : progress_) {
      if (is_default_group(*line))
        awaited = std::min(awaited.value_or(INT64_MAX), line->number("sequence").value_or(0));
    }
    Ranks behind;
    for (const auto& [rank, line] : told_) {
      const auto enqueued = line->number("enqueued");
      if (is_default_group(*line) && enqueued && enqueued < awaited) behind.push_back(rank);
    }
    behind = graph_.sinks_among(behind).certain;
    // If most are behind, the rank in front may be the one that went its own way.
    if (behind.empty() || behind.size() * 2 > std::max(told_.size(), graph_.waiting().size()) + 1)
      return {};
    add_quote(job_, suspect, told_.at(behind.front())->quote);
    return behind;
  }

  // A group's ranks are evenly spaced, so a gap among its members' numbers has a global rank.
  [[nodiscard]] Ranks find_gaps() const {
    std::map<std::string_view, std::map<int64_t, int64_t>> groups;
    for (const auto& [rank, line] : progress_) {
      if (!line->field("group").empty() && !is_default_group(*line) && line->number("member"))
        groups[line->field("group")][*line->number("member")] = rank;
    }
    Ranks gaps;
    for (const auto& [name, members] : groups) {
      const auto low = *members.begin();
      const auto high = *members.rbegin();
      if (members.size() < 3 || high.first != std::ssize(members)) continue;
      const int64_t stride = (high.second - low.second) / (high.first - low.first);
      const auto rank_at = [&](int64_t member) {
        return low.second + (member - low.first) * stride;
      };
      if (!std::ranges::all_of(members,
                               [&](const auto& m) { return rank_at(m.first) == m.second; }))
        continue;
      for (int64_t member = 0; member < high.first; ++member) {
        const int64_t rank = rank_at(member);
        if (rank >= 0) add_rank(gaps, rank);
      }
    }
    return graph_.sinks_among(gaps).certain;
  }

  [[nodiscard]] Ranks find_silent() const {
    if (graph_.waiting().empty()) return {};
    Ranks known = job_.ranks_of(job_.with_role(Role::origin, Role::fact));
    for (const Sighting* failure : job_.of("torchrun-failed"))
      add_ranks(known, job_.neighbours_of(*failure));
    add_ranks(known, graph_.waiting());
    int64_t first = known.front();
    int64_t end = known.back() + 1;
    // One node's log says nothing of the ranks on other nodes.
    const int64_t node = std::max<int64_t>(job_.setting("nproc_per_node").value_or(8), 1);
    first -= first % node;
    if (const auto world = job_.world_size())
      end = std::min(*world, (end + node - 1) / node * node);
    if (end - first > 1'000'000) return {};
    Ranks ranks;
    for (int64_t rank = first; rank < end; ++rank) ranks.push_back(rank);
    return graph_.sinks_among(ranks).certain;
  }

  [[nodiscard]] Ranks named_absent() const {
    Ranks absent;
    for (const Sighting* sighting : job_.of("monitored-barrier")) {
      for (const std::string_view part :
           absl::StrSplit(sighting->field("absent"), ',', absl::SkipEmpty())) {
        if (const auto rank = whole_number(tidy(part, 20))) add_rank(absent, *rank);
      }
    }
    return absent;
  }

  void find_absent(const Sighting& lead, Suspect& suspect) const {
    Finding& finding = suspect.finding;
    std::string wait = lead.rule->name == "store-timeout"
                           ? job_.fill("while connecting<< ({joined} joined)>>", &lead)
                       : lead.field("operation").empty()
                           ? job_.fill("in a collective<< (number {sequence})>>", &lead)
                           : job_.fill("in {operation}<< (collective {sequence})>>", &lead);
    if (const auto milliseconds = lead.number("milliseconds"))
      wait =
          fmt::format("after {} {}", seconds_text(static_cast<double>(*milliseconds) / 1000), wait);
    const std::string waiters =
        graph_.waiting().empty() ? "a process" : name_ranks(graph_.waiting());
    finding.advice = job_.fill("Record what every rank is doing when it stops: {record}");
    if (lead.rule->name.starts_with("nccl"))
      finding.advice +=
          ". If the job left Flight Recorder dumps, run rankscope explain on their folder.";

    // One that missed the barrier because it waited elsewhere is a victim.
    finding.ranks = without(named_absent(), graph_.waiting());
    if (finding.ranks.empty()) finding.ranks = find_behind(suspect);
    const Ranks silent = find_silent();
    const bool hidden = job_.saw("ray-folding") || job_.log.unexamined > 0;
    // One line from rank 1 does not show that rank 0 was silent.
    const bool whole =
        graph_.waiting().size() > 1 || job_.world_size() || job_.saw("torchrun-failed");
    if (finding.ranks.empty() && !hidden) {
      const bool few = silent.size() * 3 <= graph_.waiting().size() ||
                       (silent.size() == 1 && one_group_ && whole);
      finding.ranks = few ? silent : find_gaps();
    }
    if (!finding.ranks.empty()) {
      finding.message = fmt::format("The job hung: {} timed out {}, apparently waiting for {}",
                                    waiters, wait, name_ranks(finding.ranks));
      suspect.unknown =
          "What held it up: data loading, a save, or a branch that only it took. Silence also "
          "proves nothing if this log is incomplete.";
      return;
    }
    finding.confidence = Confidence::unknown;
    finding.message = fmt::format("The job hung: {} timed out {}", waiters, wait);
    suspect.unknown = "Which rank they waited for. One that times out is usually a victim.";
    if (hidden) {
      finding.details.emplace_back(
          "Repeated lines were folded (RAY_DEDUP_LOGS=0 stops that in Ray), so a "
          "rank's silence proves nothing.");
    } else if (!silent.empty()) {
      finding.details.push_back(fmt::format(
          "No time-out from {}, which is too little to blame anyone.", name_ranks(silent)));
      add_candidates(suspect.finding, silent);
    } else if (job_.world_size() > std::ssize(graph_.waiting()) && job_.several_nodes()) {
      finding.details.push_back(fmt::format(
          "The job has {} ranks. Add the logs of its other nodes.", *job_.world_size()));
    } else if (std::ssize(graph_.waiting()) == job_.world_size() && one_group_) {
      finding.details.emplace_back(
          "Every rank timed out, which points at the network, a stuck kernel, or "
          "calls made in different orders.");
    }
  }

  const LoggedJob& job_;
  Sightings all_;
  WaitGraph graph_;
  std::map<int64_t, const Sighting*> told_;  // of another rank's time-out
  std::map<int64_t, const Sighting*> progress_;
  bool one_group_ = true;  // nothing shows a group that numbers its members differently
};

}  // namespace

std::vector<Suspect> judge_waits(const LoggedJob& job) { return Waits(job).judge(); }

void explain_mismatch(const LoggedJob& job, Suspect& suspect) {
  std::map<int64_t, int64_t> rank_of_member;
  std::map<int64_t, std::string> calls;
  bool same_numbers = true;
  for (const Sighting* sighting : suspect.sightings) {
    const auto member = sighting->number("member");
    if (!member) continue;
    calls.emplace(*member, sighting->field("call"));
    if (const auto peer = sighting->number("peer")) calls.emplace(*peer, sighting->field("other"));
    if (const auto rank = job.rank_of(*sighting)) {
      rank_of_member.emplace(*member, *rank);
      same_numbers = same_numbers && rank == member;
    }
  }
  const bool global = same_numbers || rank_of_member.size() == calls.size();
  Sides sides;
  for (const auto& [member, call] : calls)
    add_rank(sides[call], global && !same_numbers ? rank_of_member[member] : member);
  compare_sides(job, sides, global ? "rank" : "group member", suspect);
}

}  // namespace rankscope::logs
