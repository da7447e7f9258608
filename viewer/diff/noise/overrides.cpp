#include "viewer/diff/noise/overrides.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "formats/base/input_error.h"
#include "formats/base/selection.h"
#include "formats/base/terminal.h"
#include "formats/base/text_file.h"

namespace rankscope::analysis {
namespace {

std::optional<double> parse_limit(std::string_view word) {
  if (word == "ignore") return HUGE_VAL;
  const bool percent = word.ends_with('%');
  if (percent) word.remove_suffix(1);
  double limit = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), limit);
  if (error != std::errc() || end != word.end() || !(limit >= 0)) return std::nullopt;
  return percent ? limit / 100 : limit;
}

}  // namespace

Overrides::Overrides(const std::filesystem::path& file) {
  // Pasted from a web page, a space is often a no-break space.
  const std::string all = absl::StrReplaceAll(text::TextFile(file).text(), {{"\u00a0", " "}});
  size_t number = 0;
  for (const std::string_view line : absl::StrSplit(all, '\n')) {
    ++number;
    const std::vector<std::string> words = absl::StrSplit(
        line.substr(0, line.find('#')), absl::ByAsciiWhitespace(), absl::SkipEmpty());
    if (words.empty()) continue;
    const std::optional<double> limit = parse_limit(words.back());
    if (words.size() < 2 || words.size() > 3 || !limit) {
      throw InputError(fmt::format(
          "{}, line {}: expected SITE [TENSOR] LIMIT, where LIMIT is like 1e-3, 0.1% or ignore; "
          "found \"{}\"",
          file.string(), number, text::excerpt(line)));
    }
    rules_.push_back({words[0], words.size() == 3 ? words[1] : "*", *limit, number});
  }
}

std::optional<double> Overrides::limit_for(const std::string& site,
                                           const std::string& tensor) const {
  std::optional<double> limit;
  for (const Rule& rule : rules_) {
    if (!matches_pattern(rule.site.c_str(), site.c_str()) ||
        !matches_pattern(rule.tensor.c_str(), tensor.c_str())) {
      continue;
    }
    rule.used = true;
    limit = rule.limit;
  }
  return limit;
}

std::vector<std::string> Overrides::unused() const {
  std::vector<std::string> lines;
  for (const Rule& rule : rules_) {
    if (!rule.used)
      lines.push_back(fmt::format("line {}: {} {}", rule.line, rule.site, rule.tensor));
  }
  return lines;
}

}  // namespace rankscope::analysis
