#include "viewer/logs/steps.h"

#include <re2/re2.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace rankscope::logs {
namespace {

constexpr size_t loss_anchors = 10;
constexpr int64_t sampled_lines = 2048;  // then every second, every fourth, and so on
constexpr int64_t most_quoted_runs = 1000;

enum class Reading { none, finite, bad };

const char* value_after(const char* name_end) {
  const char* at = name_end + (std::string_view(name_end, 4) == " is " ? 3 : 0);
  while (at < name_end + 12 &&
         (*at == ' ' || *at == ':' || *at == '=' || *at == '\'' || *at == '"'))
    ++at;
  return *at == 't' && std::string_view(at, 7) == "tensor(" ? at + 7 : at;
}

Reading read_value(const char* at) {
  if (*at == '-') ++at;
  if (ascii_isdigit(*at)) return Reading::finite;
  // Most step lines come here, so the words are compared only after their first letter fits.
  if (absl::ascii_tolower(*at) != 'n' && absl::ascii_tolower(*at) != 'i') return Reading::none;
  const std::string_view word(at, 3);
  const bool whole = !absl::ascii_isalpha(at[3]) || std::string_view(at, 8) == "Infinity";
  return (absl::EqualsIgnoreCase(word, "nan") || absl::EqualsIgnoreCase(word, "inf")) && whole
             ? Reading::bad
             : Reading::none;
}

// The "eval_" of "eval_loss".
std::string_view qualifier(std::string_view text, const char* at) {
  const char* begin = at;
  const auto in_name = [](unsigned char c) {
    return absl::ascii_isalpha(c) || c == '_' || c == '/';
  };
  if (begin > text.data() && begin[-1] == ' ') --begin;
  while (begin > text.data() && at - begin < 24 && in_name(begin[-1])) --begin;
  return {begin, at};
}

bool is_limit(std::string_view name) {
  return StrContains(name, "est") || StrContains(name, "min") || StrContains(name, "max") ||
         StrContains(name, "clip");
}
bool is_evaluation(std::string_view name) {
  return StrContains(name, "eval") || StrContains(name, "val_") || StrContains(name, "val/") ||
         name == "val " || StrContains(name, "valid") || StrContains(name, "test");
}

double number_at(const char* at) { return std::strtod(std::string(at, 24).c_str(), nullptr); }

void add_point(analysis::Series& series, int64_t step, double value) {
  if (!series.steps.empty() && step <= series.steps.back()) return;
  series.steps.push_back(step);
  series.values.push_back(value);
}

}  // namespace

std::optional<StepLine> StepReader::parse(std::string_view text, const char* at, bool need_marker) {
  static const RE2 counter(
      R"((?i)(?:iteration|iter|step|step/max_steps)['"]?[ :=#\[']*(\d{1,12})(?: */ *(\d{1,12}))?)",
      RE2::Latin1);
  static const RE2 bar(R"((\d{1,12})/(\d{1,12}) \[)", RE2::Latin1);
  static const RE2 marker(R"((?i)epoch|batch|learning.rate|\blr\b|grad.norm)", RE2::Latin1);
  const std::string_view message = message_around(text, at).substr(0, 900);
  StepLine line;
  for (const RE2* pattern : {&counter, &bar}) {
    re2::StringPiece rest(message.data(), message.size());
    int64_t step = 0;
    std::string total;
    // Where newlines were lost, the counter nearest before the value is the value's own.
    while (RE2::FindAndConsume(&rest, *pattern, &step, &total)) {
      if (line.step && rest.data() > at) break;
      line.step = step;
      line.total = total.empty() ? std::nullopt : std::optional<int64_t>(std::stoll(total));
    }
    if (line.step) break;
  }
  if (need_marker && !line.step && !RE2::PartialMatch(message, marker)) return std::nullopt;
  line.quote = quote_(at, message);
  line.speaker = speaker_of(text_before(text, at, 1024));
  return line;
}

void StepReader::count(BadValues& values, std::string_view text, const char* at) {
  if (values.count++ > 0) return;
  values.first = *parse(text, at, false);
  static const RE2 scale(R"(loss.scale['":= ]+(?:\d\d|[2-9]))", RE2::Latin1);
  const std::string_view message = message_around(text, at);
  steps_.scaled = steps_.scaled || RE2::PartialMatch(message, scale);
}

void StepReader::see_loss(std::string_view text, const char* at) {
  if (line_end_ != nullptr && at < line_end_) return;
  const std::string_view rest = text_from(text, at, 240);
  // A line may hold several losses. Without newlines, each value is taken for a step.
  line_end_ = rest.size() < 240 ? rest.data() + rest.size() : nullptr;
  if (++candidates_ == sampled_lines * stride_) stride_ *= 2;
  if ((candidates_ & (stride_ - 1)) != 0) {
    latest_ = at;
    lines_ += lines_ > 0 ? 1 : 0;
    return;
  }
  auto line = parse(text, at, true);
  // The further losses of a long line lie too far from its counter.
  if (!line ||
      (!line->step && steps_.last && steps_.last->step &&
       steps_.last->quote.line == line->quote.line && steps_.last->quote.file == line->quote.file))
    return;
  ++lines_;
  latest_ = nullptr;
  if (is_evaluation(qualifier(text, at))) return;
  const int64_t step = line->step.value_or(lines_);
  add_point(loss_, step, number_at(value_after(at + 4)));
  for (const std::string_view name : {"grad norm", "grad_norm"}) {
    const size_t found = rest.find(name);
    if (found == std::string_view::npos) continue;
    const char* const value = value_after(at + found + name.size());
    if (read_value(value) != Reading::none) add_point(grad_norm_, step, number_at(value));
  }
  steps_.last = std::move(line);
}

void StepReader::see_bad_loss(std::string_view text, const char* at) {
  const std::string_view name = qualifier(text, at);
  if (is_evaluation(name)) return count(steps_.bad_evaluation, text, at);
  if (is_limit(name) && (*value_after(at + 4) | 0x20) != 'n') return;
  // Printed settings, such as early_stop_loss, come before the steps.
  if (lines_ == 0 && name.ends_with('_') && !StrContains(name, "train") && !parse(text, at, true))
    return;
  if (steps_.bad_loss.count == 0) {
    // "Why is the loss nan?" is prose.
    if (at[4] == ' ' &&
        std::string_view(at + 4, value_after(at + 4)).find_first_of(":=") ==
            std::string_view::npos &&
        !parse(text, at, true))
      return;
    end_block(text);
    steps_.before_bad_loss = steps_.last;
  }
  count(steps_.bad_loss, text, at);
  see_loss(text, at);
}

void StepReader::see_bad_norm(std::string_view text, const char* at) {
  if (run_.count == 0 && is_limit(qualifier(text, at))) return;
  count(steps_.bad_norm, text, at);
  if (++run_.count == 1) ++runs_;
  if (run_.count == (runs_ <= most_quoted_runs ? 1 : 64)) run_.first = *parse(text, at, false);
  if (runs_ <= most_quoted_runs && run_.count <= 64) {
    static const RE2 zero(R"(loss['"]?[:=] ?['"]?-?0(?:\.0*)?(?:[Ee]\+00)?['", |][^{]*$)",
                          RE2::Latin1);
    const std::string_view before = text_before(text, at, 120);
    zero_loss_ = RE2::PartialMatch(before, zero);
  }
}

void StepReader::see(size_t anchor, std::string_view text, const char* at) {
  const char* const value = value_after(at + (anchor < loss_anchors ? 4 : anchors[anchor].size()));
  const Reading reading = read_value(value);
  if (reading == Reading::none) {
    // Megatron's evaluation prints "lm loss value: X".
    if (*value == 'v' && std::string_view(value, 6) == "value:" &&
        read_value(value_after(value + 5)) == Reading::bad)
      count(steps_.bad_evaluation, text, at);
    return;
  }
  if (anchor < loss_anchors) {
    if (reading == Reading::bad) return see_bad_loss(text, at);
    see_loss(text, at);
  } else if (anchor + 1 == anchors.size()) {
    if (*value != '0') count(steps_.nan_iterations, text, at);
  } else if (anchor + 2 == anchors.size()) {
    // Megatron prints no loss and no norm if every step of the interval overflowed.
    if (*value != '0' && !StrContains(text_before(text, at, 300), "grad norm"))
      see_bad_norm(text, at);
  } else if (reading == Reading::bad) {
    see_bad_norm(text, at);
  } else {
    run_.count = 0;
  }
}

void StepReader::end_block(std::string_view text) {
  if (latest_ != nullptr) {
    if (auto line = parse(text, latest_, true)) steps_.last = std::move(line);
  }
  latest_ = line_end_ = nullptr;
}

int64_t StepReader::end_file() {
  if (run_.count > steps_.lasting_bad_norm.count) {
    steps_.lasting_bad_norm = run_;
    steps_.zero_loss = zero_loss_;
  }
  if (loss_.steps.size() > steps_.loss.steps.size()) {
    steps_.loss = loss_;
    steps_.grad_norm = grad_norm_;
  }
  loss_ = {.name = "loss"};
  grad_norm_ = {.name = "grad_norm"};
  run_.count = candidates_ = runs_ = 0;
  stride_ = 1;
  zero_loss_ = false;
  return std::exchange(lines_, 0);
}

}  // namespace rankscope::logs
