// Where words and their quoted parts end.
#include <absl/strings/ascii.h>
#include <algorithm>

#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {
namespace {

constexpr size_t npos = std::string_view::npos;

bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\n'; }

size_t skip_escaped(std::string_view text, size_t at, char quote) {
  for (; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (text[at] == quote) return at + 1;
  }
  return npos;
}

size_t skip_double_quotes(std::string_view text, size_t at, int depth) {
  while (at < text.size() && text[at] != '"') {
    const bool opens = text[at] == '\\' || text[at] == '`' || text.substr(at, 2) == "$(" ||
                       text.substr(at, 2) == "${";
    at = opens ? skip_unit(text, at, depth) : at + 1;
  }
  return at < text.size() ? at + 1 : npos;
}

size_t skip_brackets(std::string_view text, size_t at, char open, char close, int depth) {
  for (int level = 0; at < text.size();) {
    if (open == '(' && text[at] == '#' && is_blank(text[at - 1])) {
      at = text.find('\n', at);
    } else if (text[at] == open || text[at] == close) {
      level += text[at++] == open ? 1 : -1;
      if (level == 0) return at;
    } else {
      at = skip_unit(text, at, depth);
    }
  }
  return npos;
}

}  // namespace

size_t skip_unit(std::string_view text, size_t at, int depth) {
  if (++depth > max_nesting) return npos;
  const char next = at + 1 < text.size() ? text[at + 1] : '\0';
  switch (text[at]) {
    case '\\':
      return std::min(at + 2, text.size());
    case '\'':
      at = text.find('\'', at + 1);
      return at == npos ? npos : at + 1;
    case '`':
      return skip_escaped(text, at + 1, '`');
    case '"':
      return skip_double_quotes(text, at + 1, depth);
    case '(':
      return skip_brackets(text, at, '(', ')', depth);
    case '$':
      if (next == '(') return skip_brackets(text, at + 1, '(', ')', depth);
      if (next == '{') return skip_brackets(text, at + 1, '{', '}', depth);
      if (next == '[') return skip_brackets(text, at + 1, '[', ']', depth);
      return next == '\'' ? skip_escaped(text, at + 2, '\'') : at + 1;
    default:
      return at + 1;
  }
}

std::vector<std::string> array_words(std::string_view text) {
  std::vector<std::string> words;
  for (size_t at = 0; at < text.size();) {
    if (is_blank(text[at])) {
      ++at;
    } else if (text.substr(at, 2) == "\\\n") {
      at += 2;
    } else if (text[at] == '#') {
      at = text.find('\n', at);
    } else {
      const size_t start = at;
      while (at < text.size() && !is_blank(text[at])) at = skip_unit(text, at);
      words.emplace_back(text.substr(start, at - start));
    }
  }
  return words;
}

size_t name_length(std::string_view text) {
  size_t length = 0;
  for (const unsigned char c : text) {
    if (c != '_' && !absl::ascii_isalpha(c) && (length == 0 || !absl::ascii_isdigit(c))) break;
    ++length;
  }
  return length;
}

size_t assignment_sign(std::string_view word) {
  size_t at = name_length(word);
  if (at == 0) return 0;
  if (word.substr(at).starts_with('[')) at = std::min(word.find(']', at), word.size() - 1) + 1;
  if (word.substr(at).starts_with('+')) ++at;
  return word.substr(at).starts_with('=') ? at : 0;
}

}  // namespace rankscope::check::shell
