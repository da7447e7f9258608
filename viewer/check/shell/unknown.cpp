#include "viewer/check/shell/unknown.h"

#include <algorithm>

namespace rankscope::check::shell {
namespace {

constexpr char opening = '\x01';
constexpr char closing = '\x02';
constexpr char ends_name = 'N';
constexpr char ends_flag = 'F';
constexpr char means_unset = 'U';
constexpr size_t most_names = 8;

// Two letters from a to p for each byte.
void encode(std::string_view text, char end, std::string& out) {
  for (const unsigned char c : text) {
    out += static_cast<char>('a' + (c >> 4));
    out += static_cast<char>('a' + (c & 15));
  }
  out += end;
}

// Calls `visit` with each run of text, and whether it is the inside of a mark.
template <typename Visit>
void for_each_run(std::string_view text, const Visit& visit) {
  while (!text.empty()) {
    const bool is_mark = text[0] == opening;
    const size_t end = std::min(text.find(is_mark ? closing : opening), text.size());
    visit(is_mark ? text.substr(1, end - 1) : text.substr(0, end), is_mark);
    text.remove_prefix(std::min(end + (is_mark ? 1 : 0), text.size()));
  }
}

void decode(std::string_view inside, Unknown& into) {
  std::string item;
  for (size_t at = 0; at < inside.size(); ++at) {
    if (inside[at] == ends_name || inside[at] == ends_flag) {
      (inside[at] == ends_name ? into.names : into.flags).insert(item);
      item.clear();
    } else if (inside[at] != means_unset && at + 1 < inside.size()) {
      item += static_cast<char>((inside[at] - 'a') * 16 + (inside[at + 1] - 'a'));
      ++at;
    }
  }
}

}  // namespace

std::string mark(const Unknown& unknown) {
  std::string out(1, opening);
  if (unknown.unset) out += means_unset;
  size_t count = 0;
  for (const std::string& name : unknown.names) {
    if (++count <= most_names) encode(name, ends_name, out);
  }
  for (const std::string& flag : unknown.flags) encode(flag, ends_flag, out);
  return out + closing;
}

bool is_known(std::string_view text) { return text.find(opening) == std::string_view::npos; }

bool is_only_marks(std::string_view text) {
  bool only = !text.empty();
  for_each_run(text, [&](std::string_view, bool is_mark) { only = only && is_mark; });
  return only;
}

Unknown unknown_in(std::string_view text) {
  Unknown all{.unset = !is_known(text)};
  for_each_run(text, [&](std::string_view run, bool is_mark) {
    if (!is_mark) return;
    all.unset = all.unset && run.starts_with(means_unset);
    decode(run, all);
  });
  return all;
}

std::string derived_from(std::string_view text) { return mark({unknown_in(text).names}); }

std::string readable(std::string_view text) {
  std::string out;
  for_each_run(text, [&](std::string_view run, bool is_mark) {
    if (!is_mark) {
      out += run;
      return;
    }
    Unknown unknown;
    decode(run, unknown);
    out += unknown.names.empty() ? "?" : *unknown.names.begin();
  });
  return out;
}

std::string without_marks(std::string_view text) {
  std::string out(text);
  std::ranges::replace_if(out, [](char c) { return c == opening || c == closing; }, '?');
  return out;
}

}  // namespace rankscope::check::shell
