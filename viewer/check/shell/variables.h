// A script's variables, and what is left of them after a branch that could go either way.
#pragma once

#include <absl/strings/str_join.h>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "viewer/check/shell/unknown.h"

namespace rankscope::check::shell {

using Words = std::vector<std::string>;
using Environment = std::map<std::string, std::string, std::less<>>;

// A plain variable is an array of one. The positional parameters are the array "@".
struct Variable {
  Words items;
  Words keys;  // of an associative array
  bool associative = false;
  bool operator==(const Variable&) const = default;
};

using Variables = std::map<std::string, Variable, std::less<>>;

// Keeps what `a` and `b` agree on. The rest becomes unknown, and depends on `cause`.
Variables merge(const Variables& a, const Variables& b, const Unknown& cause);

// Of a whole decimal number, with blanks around it or not.
std::optional<int64_t> to_integer(std::string_view text);

// At runs of the `separators`, without empty parts.
Words split(std::string_view text, std::string_view separators = " \t\n");

inline std::string join(const Words& words, std::string_view separator = " ") {
  return absl::StrJoin(words, separator);
}

inline bool is_flag(std::string_view word) { return word.size() > 2 && word.starts_with("--"); }

}  // namespace rankscope::check::shell
