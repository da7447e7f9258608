#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "viewer/check/shell/expansion.h"
#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {

bool matches(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

std::string trim(const std::string& value, const std::string& pattern, bool from_end,
                 bool longest) {
  for (size_t i = 0; i <= value.size(); ++i) {
    const size_t length = longest ? value.size() - i : i;
    const size_t kept = value.size() - length;
    if (matches(pattern, value.substr(from_end ? kept : 0, length))) {
      return value.substr(from_end ? 0 : length, kept);
    }
  }
  return value;
}

std::string replace(const std::string& value, const std::string& pattern, const std::string& with,
                    char mode) {
  if (mode == '#' || mode == '%') {
    const std::string rest = trim(value, pattern, mode == '%', true);
    if (rest == value && !pattern.empty()) return value;
    return mode == '#' ? with + rest : rest + with;
  }
  // Without a star, a match is no longer than the pattern.
  const size_t longest = pattern.find('*') == std::string::npos ? pattern.size() : value.size();
  std::string out;
  for (size_t at = 0; at < value.size();) {
    size_t length = std::min(longest, value.size() - at);
    while (length > 0 && !matches(pattern, value.substr(at, length))) --length;
    out += length > 0 ? with : value.substr(at, 1);
    at += std::max<size_t>(length, 1);
    if (length > 0 && mode != '/') return out + value.substr(at);
  }
  return out;
}

Words expand_braces(std::string_view word) {
  constexpr int64_t most_items = 10'000;
  constexpr size_t longest_word = 1024;
  size_t open = 0;
  while (open < word.size() && word[open] != '{') open = skip_unit(word, open);
  const size_t close = word.find('}', open);
  if (close == std::string_view::npos || word.size() > longest_word) return {std::string(word)};
  const std::string_view inside = word.substr(open + 1, close - open - 1);
  Words items;
  if (const size_t dots = inside.find(".."); dots != std::string_view::npos) {
    const auto first = to_integer(inside.substr(0, dots));
    const auto last = to_integer(inside.substr(dots + 2));
    const size_t width = inside.starts_with('0') ? dots : 1;
    if (first && last && *first >= 0 && *last >= *first && *last - *first < most_items) {
      for (int64_t i = 0; i <= *last - *first; ++i) {
        items.push_back(fmt::format("{:0{}}", *first + i, width));
      }
    }
  } else if (inside.find(',') != std::string_view::npos &&
             inside.find_first_of("{\"'") == std::string_view::npos) {
    items = split(inside, ",");
  }
  if (items.empty()) return {std::string(word)};
  for (std::string& item : items) {
    item = fmt::format("{}{}{}", word.substr(0, open), item, word.substr(close + 1));
  }
  return items;
}

}  // namespace rankscope::check::shell
