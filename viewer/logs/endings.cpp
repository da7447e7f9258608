#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/logs/suspects.h"

namespace rankscope::logs {
namespace {

using namespace analysis;

// Linux's numbers, whatever the machine that reads the log.
struct Signal {
  int64_t number;
  std::string_view name;
  std::string_view words;  // the start of what shells and runtimes print
  std::string_view meaning;
};
constexpr Signal signals[] = {
    {1, "SIGHUP", "Hangup", ""},
    {2, "SIGINT", "Interrupt", ""},
    {4, "SIGILL", "Illegal", "A library was built for a newer processor."},
    {6, "SIGABRT", "Abort", "Native code gave up; its reason is usually printed just before."},
    {7, "SIGBUS", "Bus", "Shared memory (/dev/shm) ran out, or a mapped file was cut short."},
    {8, "SIGFPE", "Floating",
     "Native code divided an integer by zero, as an empty tensor can make it."},
    {9, "SIGKILL", "Killed",
     "Most often the host ran out of memory, and the kernel killed the process."},
    {9, "SIGKILL", "Out Of Memory", ""},
    {11, "SIGSEGV", "Seg", "Native code touched memory that it does not own."},
    {15, "SIGTERM", "Terminated", ""}};
constexpr int64_t sig_abort = 6;
constexpr int64_t sig_kill = 9;

// 0 for an ordinary exit.
int64_t signal_of(const Sighting& sighting) {
  if (const auto code = sighting.number("code"))
    return *code < 0 && *code > -65 ? -*code : *code > 128 && *code < 160 ? *code - 128 : 0;
  const std::string_view text = sighting.field("signal");
  for (const Signal& signal : signals) {
    if (text == signal.name || text.starts_with(signal.words)) return signal.number;
  }
  return sighting.number("signal").value_or(15);
}

bool is_request(int64_t signal) { return signal == 1 || signal == 2 || signal == 15; }

// The signals and exit codes that an earlier error or a stop request explains.
class ExplainedEndings {
 public:
  explicit ExplainedEndings(const LoggedJob& job) : job_(job) {
    for (const Sighting* sighting : job.of("torchrun-closing"))
      stopped_.emplace(sighting->quote.file, sighting->speaker.task, sighting->speaker.node,
                       sighting->speaker.pid);
    for (const Sighting& sighting : job.log.sightings) {
      const Role role = sighting.rule->role;
      if (role == Role::outside) stop_ = stop_ != nullptr ? stop_ : &sighting;
      if (role > Role::lost_peer || role == Role::ending || role == Role::symptom ||
          role == Role::outside || sighting.rule->has(by_launcher) || job.survived(sighting))
        continue;
      const auto rank = job.rank_of(sighting);
      if (rank) with_error_.insert(*rank);
      if (rank && role == Role::waiting && sighting.rule->name != "nccl-dump")
        waited_.insert(*rank);
      any_error_ = true;
      error_without_rank_ = error_without_rank_ || !rank;
      aborts_ = aborts_ || role <= Role::late || role == Role::transport ||
                sighting.rule->name.starts_with("nccl-") || sighting.rule->name == "hccl-timeout" ||
                sighting.rule->name == "watchdog-stuck";
    }
  }

  [[nodiscard]] bool stopped(const Sighting& ending) const {
    const Speaker& speaker = ending.speaker;
    return ending.rule->has(by_launcher) &&
           stopped_.contains({ending.quote.file, speaker.task, speaker.node, speaker.pid});
  }

  [[nodiscard]] bool includes(const Sighting& ending) const {
    const int64_t signal = signal_of(ending);
    const auto rank = job_.rank_of(ending);
    if (stopped(ending) || (rank && waited_.contains(*rank))) return true;
    if (is_request(signal)) return any_error_ || stop_ != nullptr;
    if (stop_ != nullptr && stop_->quote.file == ending.quote.file && stop_->first < ending.first)
      return true;
    const bool has_error = rank ? with_error_.contains(*rank) : any_error_;
    if (signal == sig_abort) return aborts_ || (rank && has_error);
    // srun kills the remaining tasks once one has failed.
    if (signal == sig_kill && ending.rule->name == "srun-exit")
      return any_error_ && after_other_task(ending);
    if (signal != 0) return false;
    return has_error || (ending.number("code") == 1 && (error_without_rank_ || aborts_));
  }

 private:
  [[nodiscard]] bool after_other_task(const Sighting& ending) const {
    const Sighting& first = *job_.of("srun-exit").front();
    return &first != &ending && signal_of(first) != sig_kill;
  }

  const LoggedJob& job_;
  std::set<std::tuple<size_t, int32_t, uint32_t, int32_t>> stopped_;
  std::set<int64_t> with_error_;
  std::set<int64_t> waited_;
  const Sighting* stop_ = nullptr;
  bool any_error_ = false;
  bool error_without_rank_ = false;
  bool aborts_ = false;  // after errors of these kinds, processes abort by design
};

void describe_signal(const LoggedJob& job, int64_t number, const std::string& who,
                     Suspect& suspect) {
  const auto* known = std::ranges::find(signals, number, &Signal::number);
  const std::string name =
      known != std::end(signals) ? std::string(known->name) : fmt::format("signal {}", number);
  Finding& finding = suspect.finding;
  add_evidence(suspect, "signal_name", name);
  if (is_request(number)) {
    suspect.role = Role::outside;
    finding.message = fmt::format("The job was stopped by {}", name);
    finding.confidence = Confidence::unknown;
    finding.ranks.clear();
    suspect.unknown =
        "Who sent it: a user, a scheduler, or the launcher after another node failed.";
    finding.advice = "Put every node's log in one folder and run rankscope explain on it.";
    return;
  }
  finding.message =
      fmt::format("{} {} {}", who, number == sig_kill ? "was killed by" : "died of", name);
  if (finding.ranks.size() > 1 && number == sig_kill)
    finding.message = who + " were killed by SIGKILL";
  if (known != std::end(signals)) finding.details.emplace_back(known->meaning);
  if (number == sig_kill) {
    suspect.unknown = "Who sent the signal.";
    finding.advice = job.fill(
        "Look for \"Out of memory\" in that node's dmesg. To see what the rank was doing: "
        "{record}");
  } else {
    suspect.unknown = "The operation and the sample that it was working on.";
    finding.advice =
        job.fill("Record the operation in flight, its samples and a backtrace: {record}");
  }
}

}  // namespace

Sightings killed_processes(const LoggedJob& job) {
  const ExplainedEndings explained(job);
  Sightings killed = job.with_role(Role::ending, Role::ending);
  std::erase_if(killed, [&](const Sighting* s) {
    return signal_of(*s) != sig_kill || explained.stopped(*s);
  });
  return killed;
}

std::vector<Suspect> judge_endings(const LoggedJob& job) {
  const ExplainedEndings explained(job);
  std::map<int64_t, Sightings> by_signal;
  for (const Sighting* ending : job.with_role(Role::ending, Role::ending)) {
    if (ending->number("code") != 0 && !explained.includes(*ending))
      by_signal[signal_of(*ending)].push_back(ending);
  }
  if (job.saw("oom-killer")) by_signal.erase(sig_kill);

  std::vector<Suspect> suspects;
  for (const auto& [signal, endings] : by_signal) {
    // Launchers exit with 1 after any failure, and so do the peers of a process that died.
    if (signal == 0 && std::ranges::any_of(by_signal, [](const auto& other) {
          return other.first != 0 && !is_request(other.first);
        }))
      continue;
    Suspect& suspect = suspects.emplace_back(suspect_of(job, endings));
    Finding& finding = suspect.finding;
    add_quote(job, suspect, endings.front()->quote);
    std::string who = job.who(endings);
    if (who.empty()) who = "a process";
    who[0] = absl::ascii_toupper(who[0]);
    if (signal != 0) {
      describe_signal(job, signal, who, suspect);
    } else {
      finding.message = fmt::format("{} exited with code {}, and no message says why", who,
                                    endings.front()->field("code"));
      finding.confidence = Confidence::unknown;
      suspect.unknown = "Its error, which may have gone to another file.";
      finding.advice =
          job.fill("Pass the whole output of every node, standard error included. Or: {record}");
    }
    if (finding.ranks.empty() && who.starts_with("Local"))
      suspect.unknown += " Its global rank: the log does not say which node this is.";
    if (suspect.role == Role::ending && job.saw("torchrun-failed") && job.several_nodes())
      suspect.unknown += " Whether another node failed earlier: torchrun sees only its own.";
  }
  return suspects;
}

}  // namespace rankscope::logs
