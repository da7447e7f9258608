#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "viewer/findings/phrases.h"
#include "viewer/logs/suspects.h"

namespace rankscope::logs {
namespace {

using namespace analysis;

constexpr size_t most_groups = 200;

// An exception's name also turns up in warnings and prose.
bool is_raised(const Sighting& sighting) {
  if (!sighting.rule->has(fallback) || sighting.rule->role != Role::exception) return true;
  const std::string_view line = sighting.quote.text;
  const std::string_view before = line.substr(0, line.find(sighting.field("type")));
  if (sighting.uncaught || !sighting.stack.innermost.empty()) return true;
  return !sighting.field("text").empty() && !sighting.rule->has(after_frames) &&
         std::ranges::none_of(
             std::initializer_list<std::string_view>{"arning", "WARN", "INFO", "DEBUG", "[W"},
             [&](std::string_view word) { return StrContains(before, word); });
}

// These follow the death of a peer or a worker, so they rank below other exceptions.
bool is_broken_connection(std::string_view type) {
  return type == "EOFError" || type == "BrokenPipeError" || type == "ConnectionResetError" ||
         type == "ConnectionRefusedError" || type.ends_with("EngineDeadError");
}

bool is_judged_elsewhere(Role role) { return role == Role::ending || role == Role::waiting; }

// An error that follows its own process's time-out, or the order to stop, is only a consequence.
class Aftermath {
 public:
  explicit Aftermath(const LoggedJob& job) : job_(job) {
    for (const Sighting* sighting : job.with_role(Role::outside, Role::lost_peer)) {
      if (job.survived(*sighting) || sighting->rule->role == Role::transport) continue;
      if (sighting->rule->role == Role::outside) {
        of_file_.emplace(sighting->quote.file, sighting);
      } else if (const auto rank = job.rank_of(*sighting);
                 rank && (sighting->rule->name != "nccl-dump" || !sighting->field("own").empty())) {
        of_rank_.emplace(*rank, sighting);
        if (sighting->rule->name == "nccl-timeout") aborted_.emplace(*rank, sighting);
      }
    }
  }

  [[nodiscard]] bool includes(const Sighting& sighting) const {
    const auto follows = [&](const auto& starts, auto key) {
      const auto start = starts.find(key);
      return start != starts.end() && start->second->quote.file == sighting.quote.file &&
             start->second->quote.line < sighting.quote.line &&
             start->second->steps_before + 2 >= sighting.steps_before;
    };
    // On Ascend, the code that tells of a time-out comes some lines below the exception.
    if (sighting.field("type") == "RuntimeError" || sighting.rule->name == "npu-function") {
      const Sightings& codes = job_.of("hccl-timeout");
      const auto next = std::ranges::lower_bound(codes, sighting.first, {}, &Sighting::first);
      if (next != codes.end() && (*next)->quote.file == sighting.quote.file &&
          (*next)->quote.line < sighting.quote.line + 12 &&
          (!(*next)->speaker.known() || (*next)->speaker == sighting.speaker))
        return true;
    }
    const Rule& rule = *sighting.rule;
    const int64_t rank = job_.rank_of(sighting).value_or(-1);
    if (rule.role > Role::late || rule.name == "hardware" || rule.kind == Kind::collective_mismatch)
      return false;
    // An aborted collective leaves garbage in its output, which can set off any error.
    if (follows(aborted_, rank)) return true;
    if (rule.role == Role::exception && follows(of_rank_, rank)) return true;
    return (rule.role == Role::exception || rule.role == Role::late ||
            rule.name == "loader-killed") &&
           follows(of_file_, sighting.quote.file);
  }

 private:
  const LoggedJob& job_;
  std::map<size_t, const Sighting*> of_file_;
  std::map<int64_t, const Sighting*> of_rank_;
  std::map<int64_t, const Sighting*> aborted_;
};

void add_stack(Suspect& suspect) {
  const auto found = std::ranges::find_if(
      suspect.sightings, [](const Sighting* s) { return !s->stack.innermost.empty(); });
  if (found == suspect.sightings.end()) return;
  const Stack& stack = (*found)->stack;
  Finding& finding = suspect.finding;
  finding.details.push_back(fmt::format("Raised at {}{}.", stack.innermost,
                                        stack.own.empty() ? "" : ", called from " + stack.own));
  if (suspect.role >= Role::late) return;
  finding.place.site = stack.own.empty() ? stack.innermost : stack.own;
  if (finding.place.phase == Phase::none) finding.place.phase = stack.phase;
}

}  // namespace

void add_quote(const LoggedJob& job, Suspect& suspect, const Quote& quote) {
  std::string line = job.cite(quote);
  if (std::ranges::count(suspect.finding.details, line) == 0)
    suspect.finding.details.push_back(std::move(line));
}

Suspect suspect_of(const LoggedJob& job, const Sightings& sightings) {
  // The message comes from the sighting with the most fields.
  const Sighting& first = **std::ranges::max_element(
      sightings, {}, [](const Sighting* s) { return std::min<size_t>(s->fields.size(), 3); });
  const Rule& rule = *first.rule;
  Suspect suspect{.role = rule.role,
                  .sightings = sightings,
                  .quote = first.quote,
                  .unknown = std::string(rule.unknown)};
  Finding& finding = suspect.finding;
  finding.kind = rule.kind;
  finding.confidence = rule.role >= Role::transport && rule.role <= Role::aftermath
                           ? Confidence::unknown
                       : rule.has(certain) ? Confidence::proven
                                           : Confidence::likely;
  finding.message = job.fill(rule.message, &first);
  finding.advice = job.fill(rule.advice, &first);
  finding.place.phase = rule.phase;
  if (first.number("step") >= 0) finding.place.step = first.number("step");
  if (!rule.has(blameless)) finding.ranks = job.ranks_of(sightings);
  add_evidence(suspect, "rule", std::string(rule.name));
  for (const auto& [name, value] : first.fields) {
    if (name == "rank" || name == "step") continue;
    const auto number = whole_number(value);
    add_evidence(suspect, name == "local" ? "local_rank" : name,
                 number ? Value(*number) : Value(value));
  }
  add_quote(job, suspect, first.quote);

  int64_t count = 0;
  for (const Sighting* sighting : sightings) count += sighting->count;
  add_evidence(suspect, "count", count);
  const std::string who = job.who(sightings);
  if (rule.role != Role::ending && (count > 1 || (finding.ranks.empty() && !who.empty()))) {
    finding.details.push_back(
        fmt::format("Printed {}{}.", count > 1 ? counted(count, "time") : "once",
                    who.empty() || rule.has(by_launcher) ? "" : ", by " + who));
  }
  add_stack(suspect);
  return suspect;
}

std::vector<Suspect> judge_messages(const LoggedJob& job) {
  const Aftermath aftermath(job);
  std::map<std::tuple<std::string_view, std::string, Role, bool>, size_t> index;
  std::vector<std::tuple<Sightings, Role, bool>> groups;
  for (const Sighting* sighting : job.with_role(Role::origin, Role::hint)) {
    const Rule& rule = *sighting->rule;
    if (is_judged_elsewhere(rule.role) || !is_raised(*sighting)) continue;
    const bool survived = job.survived(*sighting);
    Role role = aftermath.includes(*sighting) ? Role::aftermath : rule.role;
    // Python prints the exception that was being handled first, and the one that escaped last.
    if (role == Role::exception && sighting->stack.chained) role = Role::aftermath;
    if (role == Role::exception && is_broken_connection(sighting->field("type")))
      role = Role::transport;
    if (rule.name == "mask-weights" && job.saw("mask-values")) continue;
    std::string words;
    if (rule.has(fallback)) words = without_digits(job.fill(rule.message, sighting)).substr(0, 80);
    const auto key = std::tuple(rule.name, std::move(words), role, survived);
    if (!index.contains(key)) {
      if (survived && groups.size() >= most_groups) continue;
      index[key] = groups.size();
      groups.emplace_back(Sightings{}, role, survived);
    }
    std::get<Sightings>(groups[index[key]]).push_back(sighting);
  }

  std::vector<Suspect> suspects;
  size_t unknown_kinds = 0;
  for (const auto& [sightings, role, survived] : groups) {
    const Rule& rule = *sightings.front()->rule;
    if (rule.has(fallback) && !survived && !sightings.front()->uncaught &&
        ++unknown_kinds > most_groups)
      continue;
    Suspect& suspect = suspects.emplace_back(suspect_of(job, sightings));
    suspect.role = role;
    if (survived || role == Role::hint)
      suspect.finding.severity = rule.has(harmless) ? Severity::note : Severity::warning;
    explain_further(job, suspect);
  }
  return suspects;
}

}  // namespace rankscope::logs
