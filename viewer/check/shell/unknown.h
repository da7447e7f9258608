// A value that cannot be known without running the script travels through it as a mark in the text.
// A mark has no blanks, quotes or wildcards, so splitting and `eval` leave it whole.
#pragma once

#include <set>
#include <string>
#include <string_view>

namespace rankscope::check::shell {

struct Unknown {
  std::set<std::string> names;  // what it depends on, such as "$1" or "$(hostname)"
  // Only variables that nothing sets: the shell would put nothing here unless the caller sets them.
  bool unset = false;
  // If it stands for one of several lists of flags: all that any of them has.
  std::set<std::string> flags;
};

std::string mark(const Unknown& unknown);
bool is_known(std::string_view text);
bool is_only_marks(std::string_view text);

// All the marks of `text` as one.
Unknown unknown_in(std::string_view text);

// The mark for something computed from `text`.
std::string derived_from(std::string_view text);

// With names in place of the marks.
std::string readable(std::string_view text);

// Makes text from outside unable to pass for a mark.
std::string without_marks(std::string_view text);

}  // namespace rankscope::check::shell
