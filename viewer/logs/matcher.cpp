#include "viewer/logs/matcher.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "viewer/logs/anchors.h"

// Views mark places in one buffer here, and no pointer is read as a C string.
// NOLINTBEGIN(bugprone-suspicious-stringview-data-usage)
namespace rankscope::logs {
namespace {

constexpr int64_t runs_before_folding = 2048;
// After so many different lines, a rule runs once more for each `bytes_for_a_run`.
constexpr int64_t runs_before_sampling = 24'000;
constexpr int64_t bytes_for_a_run = 128 << 10;
constexpr size_t remembered_lines = 1 << 16;
constexpr size_t most_of_a_rule = 20'000;
constexpr size_t most_of_a_process = 12;
constexpr size_t most_without_a_process = 256;

uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15U;
  return hash ^ (hash >> 29);
}

uint64_t hash_of(uint64_t seed, const Speaker& speaker) {
  const auto pair = [](uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; };
  return mix(mix(mix(seed, pair(speaker.rank, speaker.local)), pair(speaker.task, speaker.pid)),
             speaker.node);
}

// Reads up to 7 bytes past the text.
uint64_t hash_of(uint64_t hash, std::string_view text, bool with_digits) {
  constexpr uint64_t ones = 0x0101010101010101U;
  for (size_t at = 0; at < text.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, text.data() + at, 8);
    if (text.size() - at < 8) word &= ~uint64_t{0} >> (64 - 8 * (text.size() - at));
    if (!with_digits) {
      const uint64_t high = ((word ^ (0x30 * ones)) >> 4) & (0x0f * ones);
      const uint64_t not_digit = ((high + 0x0f * ones) >> 4) & ones;
      word &= not_digit * 0x0f | 0xf0 * ones;
    }
    hash = (hash << 23 | hash >> 41) + word * 0x9e3779b97f4a7c15U;
  }
  return mix(hash, text.size());
}

bool numbers_matter(const Rule& rule) {
  return rule.role == Role::fact || rule.role == Role::ending;
}

uint64_t repeat_key_of(const Sighting& sighting) {
  const Rule& rule = *sighting.rule;
  const bool exact = numbers_matter(rule) || rule.role == Role::waiting ||
                     rule.kind == analysis::Kind::collective_mismatch;
  uint64_t repeat_key = 0;
  for (const auto& [name, value] : sighting.fields)
    repeat_key =
        mix(repeat_key, std::hash<std::string>{}(name + (exact ? value : without_digits(value))));
  return repeat_key;
}

// Where newlines were lost, the next traceback or log line follows at once.
std::string_view rest_of_message(const Hit& hit, std::string_view start) {
  static const RE2 next(
      R"( Traceback \(most|\sFile "|During handling|The above exc| \[?[EW]\d{4} \d\d:| \[20\d\d-| \[repeated \d|['"]\]\s*$)",
      RE2::Latin1);
  const std::string_view message = message_around(hit.text, hit.at);
  const std::string_view rest = message.substr(start.data() + start.size() - message.data(), 600);
  re2::StringPiece found;
  return next.Match(rest, 0, rest.size(), RE2::UNANCHORED, &found, 1)
             ? rest.substr(0, found.data() - rest.data())
             : rest;
}

// Tracebacks and pasted programs quote the statements that raise and catch these messages.
bool is_source_code(std::string_view before) {
  static const RE2 statement(
      R"((?:\b(?:raise|except|import) $)|(?:^|\s\s)(?:(?:except|import|from \S+ import) (?:[\w (),.]*[(,.] ?)?|(?:raise|assert|print|if|elif)\b[^"]*(?:"[^"]*"[^"]*)*"[^"]*)$)",
      RE2::Latin1);
  return RE2::PartialMatch(before, statement);
}

// PyTorch logs the exceptions that it works around at this level.
bool is_logged_as_warning(std::string_view before) {
  static const RE2 level(R"((?:^|[\[ :])W\d{3,4} \d\d:[^\]]*\] (?:\[[\d/_]+\] )?$)", RE2::Latin1);
  return RE2::PartialMatch(before, level);
}

std::string_view lead_of(const Hit& hit, std::string_view span) {
  const char* const begin = message_around(hit.text, hit.at).data();
  return {std::min(begin, span.data()), span.data()};
}

}  // namespace

std::string_view Sighting::field(std::string_view name) const {
  for (const auto& [key, value] : fields) {
    if (key == name) return value;
  }
  return {};
}

std::optional<int64_t> Sighting::number(std::string_view name) const {
  return whole_number(field(name));
}

Matcher::Matcher(Log& log, QuoteAt quote)
    : log_(log), quote_(std::move(quote)), remembered_(remembered_lines) {
  for (const auto rules : {model_rules(), cluster_rules(), fact_rules()}) {
    for (const Rule& rule : rules) {
      for (const std::string_view anchor : absl::StrSplit(rule.anchors, '|', absl::SkipEmpty())) {
        anchors_.push_back(anchor);
        state_of_anchor_.push_back(states_.size());
      }
      states_.push_back({.rule = &rule});
    }
  }
}

void Matcher::begin_file(const Speaker& owner) {
  owner_ = owner;
  prefix_position_ = -1;
}

std::optional<std::string_view> Matcher::match(State& state, const Hit& hit, Sighting& sighting) {
  const Rule& rule = *state.rule;
  if (!state.pattern) {
    state.pattern = std::make_unique<RE2>(std::string(rule.pattern), RE2::Latin1);
    if (!state.pattern->ok())
      throw std::logic_error("bad pattern in rule " + std::string(rule.name));
  }
  const size_t offset = hit.at - hit.text.data();
  const size_t lead = std::min<size_t>(offset, 400);
  const std::string_view window = rule.has(multiline) ? hit.text.substr(offset - lead, lead + 1600)
                                                      : message_around(hit.text, hit.at);
  std::array<re2::StringPiece, 16> groups;
  const int count = 1 + state.pattern->NumberOfCapturingGroups();
  // Earlier messages on the same line may match too.
  for (size_t from = 0;;
       from = groups[0].data() + std::max<size_t>(groups[0].size(), 1) - window.data()) {
    if (!state.pattern->Match(window, from, window.size(), RE2::UNANCHORED, groups.data(), count) ||
        groups[0].data() > hit.at + 8)
      return std::nullopt;
    if (groups[0].data() + groups[0].size() > hit.at) break;
  }
  for (const auto& [index, group] : state.pattern->CapturingGroupNames()) {
    if (groups[index].empty()) continue;
    // A pattern's alternatives number their groups, since RE2 wants different names.
    std::string name = group.substr(0, group.find_last_not_of("0123456789") + 1);
    const size_t most = name == "config" ? 1600 : 400;
    sighting.fields.emplace_back(std::move(name),
                                 tidy({groups[index].data(), groups[index].size()}, most));
  }
  return std::string_view(groups[0].data(), groups[0].size());
}

// Whether a rule that knows more covers this exception.
bool Matcher::is_explained(const Hit& hit, std::string_view span) {
  const std::string_view start = span.substr(0, 260);
  const std::string_view near(start.data() - text_before(hit.text, start.data(), 24).size(),
                              start.data() + start.size());
  const char* const end = near.data() + near.size();
  bool explained = false;
  // Every matcher has the same anchors.
  static const Anchors finder(anchors_);
  finder.scan(near.data(), end, [&](size_t anchor, const char* at) {
    State& state = states_[state_of_anchor_[anchor]];
    if (explained || at < near.data() || at >= end || state.rule->role >= Role::hint ||
        state.rule->has(fallback))
      return;
    Sighting scratch;
    explained = match(state, {hit.text, at}, scratch).has_value();
  });
  return explained;
}

int32_t Matcher::examine(State& state, Hit hit, const Speaker& speaker) {
  const Rule& rule = *state.rule;
  if (rule.has(after_frames)) hit.at = line_after_frames(hit.text, hit.at, speaker);
  if (hit.at == nullptr) return -1;
  Sighting sighting{.rule = &rule, .speaker = speaker};
  auto span = match(state, hit, sighting);
  if (!span || (rule.role < Role::hint && is_source_code(lead_of(hit, *span)))) return -1;
  if (rule.has(fallback)) {
    const std::string_view type = sighting.field("type");
    // Those have an anchor of their own.
    if (rule.has(after_frames) && (type.ends_with("Error") || type.ends_with("Exception")))
      return -1;
    const std::string_view rest = rest_of_message(hit, *span);
    span = std::string_view(span->data(), rest.data() + rest.size());
    if (is_explained(hit, *span)) return -1;
    if (std::string words = tidy(rest, 300); !words.empty())
      sighting.fields.emplace_back("text", std::move(words));
  }
  Speaker& who = sighting.speaker;
  if (rule.has(by_launcher)) who.rank = who.local = who.pid = -1;
  if (who.task < 0) who.task = owner_.task;
  if (who.local < 0) who.local = owner_.local;
  for (const auto& [name, part] : {std::pair{"rank", &who.rank},
                                   {"local", &who.local},
                                   {"task", &who.task},
                                   {"pid", &who.pid}}) {
    if (const auto number = sighting.number(name); number >= 0 && number < 100'000'000)
      *part = static_cast<int32_t>(*number);
  }
  return keep(state, std::move(sighting), hit, *span, speaker);
}

int32_t Matcher::keep(State& state, Sighting sighting, const Hit& hit, std::string_view span,
                      const Speaker& prefix) {
  const Rule& rule = *state.rule;
  const uint64_t key = hash_of(mix(&state - states_.data(), log_.files.size()), sighting.speaker);
  if (state.kept >= most_of_a_rule && !of_process_.contains(key)) {
    log_.unexamined += rule.role < Role::hint ? 1 : 0;
    return -1;
  }
  std::vector<int32_t>& own = of_process_[key];
  sighting.repeat_key = repeat_key_of(sighting);
  for (const int32_t index : own) {
    if (log_.sightings[index].repeat_key != sighting.repeat_key) continue;
    repeat(index, hit);
    return index;
  }
  const std::string_view message = message_around(hit.text, hit.at);
  const char* const start = std::max(span.data(), message.data());
  std::string_view shown = message;
  if (start - message.data() > 120) {
    const std::string_view lead(start - 70, start);
    shown = {lead.data() + (lead.find(' ') + 1), message.data() + message.size()};
  }
  if (rule.has(multiline)) shown = span;
  sighting.quote = quote_(hit.at, shown);
  sighting.first = sighting.last = hit.position;
  sighting.steps_before = hit.steps_before;
  if (rule.role <= Role::lost_peer && rule.role != Role::ending && !rule.has(by_launcher)) {
    static const RE2 raised(R"((?:Error|Exception|Interrupt|Iteration)\b)", RE2::Latin1);
    static const RE2 hooked(R"(^\[rank\d+\]: +[\w.]+(?:Error|Exception|Interrupt|Iteration)\b)",
                            RE2::Latin1);
    sighting.uncaught = RE2::PartialMatch(message, hooked);
    if (rule.has(fallback) || RE2::PartialMatch(message, raised))
      sighting.stack = stack_before(hit.text, hit.at, prefix);
    if (rule.has(fallback) && is_logged_as_warning(lead_of(hit, span)))
      sighting.stack.ignored = true;
    if (sighting.stack.raised_on >= 0) sighting.speaker = {.rank = sighting.stack.raised_on};
  }
  if (rule.role < Role::hint && rule.role != Role::ending && !sighting.stack.ignored &&
      (sighting.uncaught || !rule.has(recoverable)))
    failed_ = true;
  // Beyond its limit, a process's first messages and its latest are kept.
  if (own.size() >= (sighting.speaker.known() ? most_of_a_process : most_without_a_process) ||
      (state.kept >= most_of_a_rule && !own.empty())) {
    const auto oldest = std::ranges::min_element(own.begin() + std::ssize(own) / 2, own.end(), {},
                                                 [&](int32_t i) { return log_.sightings[i].last; });
    log_.sightings[*oldest] = std::move(sighting);
    return *oldest;
  }
  ++state.kept;
  own.push_back(static_cast<int32_t>(log_.sightings.size()));
  log_.sightings.push_back(std::move(sighting));
  return own.back();
}

void Matcher::repeat(int32_t sighting, const Hit& hit) {
  Sighting& known = log_.sightings[sighting];
  ++known.count;
  known.last = hit.position;
  known.steps_before = hit.steps_before;
}

// A line often holds several anchors, with no new prefix between them.
const Speaker& Matcher::prefix_of(const Hit& hit) {
  const int64_t gap = hit.position - prefix_position_;
  if (prefix_position_ < 0 || gap < 0 || gap > 48 ||
      std::any_of(hit.at - gap, hit.at, [](char c) { return c == '\n' || c == '[' || c == '('; }))
    prefix_ = speaker_of(text_before(hit.text, hit.at, 1024));
  prefix_position_ = hit.position;
  return prefix_;
}

void Matcher::see(size_t anchor, const Hit& hit) {
  State& state = states_[state_of_anchor_[anchor]];
  if (failed_ && state.rule->role == Role::mention) return;
  if (state.runs > runs_before_sampling + hit.position / bytes_for_a_run && !hit.near_end) {
    log_.unexamined += state.rule->role < Role::hint ? 1 : 0;
    return;
  }
  const Speaker& speaker = prefix_of(hit);
  if (state.runs < runs_before_folding) {
    ++state.runs;
    examine(state, hit, speaker);
    return;
  }
  // Some anchors end their message, so a little of what comes before counts too.
  const size_t lead = text_before(hit.text, hit.at, 16).size();
  const std::string_view words(hit.at - lead, lead + text_from(hit.text, hit.at, 112).size());
  const uint64_t key =
      hash_of(hash_of(mix(anchor, log_.files.size()), speaker), words, numbers_matter(*state.rule));
  Remembered* const pair = &remembered_[key % remembered_lines & ~size_t{1}];
  for (const Remembered& known : {pair[0], pair[1]}) {
    if (known.key != key) continue;
    if (known.sighting >= 0) repeat(known.sighting, hit);
    return;
  }

  ++state.runs;
  pair[1] = pair[0];
  pair[0] = {key, examine(state, hit, speaker)};
}

}  // namespace rankscope::logs
// NOLINTEND(bugprone-suspicious-stringview-data-usage)
