#include "viewer/check/shell/variables.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <charconv>

namespace rankscope::check::shell {
namespace {

// An item of an array may hold a flag together with its value.
Words words_of(const Variable& variable) { return split(join(variable.items)); }

bool holds_flags(const Words& words) {
  return std::ranges::any_of(words, [](const std::string& word) {
    return is_flag(word) || !unknown_in(word).flags.empty();
  });
}

// Scripts add to their lists of flags in branches. Only the flags that differ become unknown.
Words merge_flags(const Words& a, const Words& b, Unknown differing) {
  const auto starts_flag = [](const Words& words, size_t at) {
    return at == words.size() || is_flag(words[at]) || !unknown_in(words[at]).flags.empty();
  };
  auto head = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  while (head > 0 && !(starts_flag(a, head) && starts_flag(b, head))) --head;
  size_t tail = 0;
  while (head + tail < std::min(a.size(), b.size()) && a.rbegin()[tail] == b.rbegin()[tail]) ++tail;
  while (tail > 0 && !starts_flag(a, a.size() - tail)) --tail;

  for (const Words* side : {&a, &b}) {
    for (size_t i = head; i + tail < side->size(); ++i) {
      const std::string& word = (*side)[i];
      if (is_flag(word)) differing.flags.insert(readable(word.substr(0, word.find('='))));
      differing.flags.merge(unknown_in(word).flags);
    }
  }
  Words merged(a.begin(), a.begin() + static_cast<ptrdiff_t>(head));
  if (a != b) merged.push_back(mark(differing));
  merged.insert(merged.end(), a.end() - static_cast<ptrdiff_t>(tail), a.end());
  return merged;
}

Variable merge_one(const Variable& a, const Variable& b, const Unknown& cause) {
  if (a == b) return a;
  Unknown differing{cause.names};
  const Words left = words_of(a);
  const Words right = words_of(b);
  if (!holds_flags(left) && !holds_flags(right)) return {{mark(differing)}};
  const Words merged = merge_flags(left, right, differing);
  if (a.items.size() > 1 || b.items.size() > 1) return {merged};
  return {{" " + join(merged) + " "}};
}

}  // namespace

Variables merge(const Variables& a, const Variables& b, const Unknown& cause) {
  const Variable none;
  Variables merged;
  for (const auto& [name, variable] : a) {
    const auto other = b.find(name);
    merged[name] = merge_one(variable, other == b.end() ? none : other->second, cause);
  }
  for (const auto& [name, variable] : b) {
    if (!a.contains(name)) merged[name] = merge_one(none, variable, cause);
  }
  return merged;
}

std::optional<int64_t> to_integer(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n+"), text.size()));
  text = text.substr(0, text.find_last_not_of(" \t\n") + 1);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size()) return {};
  return value;
}

Words split(std::string_view text, std::string_view separators) {
  // Given no separators, Abseil would split after every character.
  if (separators.empty()) return std::vector(text.empty() ? 0 : 1, std::string(text));
  return absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipEmpty());
}

}  // namespace rankscope::check::shell
