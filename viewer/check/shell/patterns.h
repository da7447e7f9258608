// The operations of ${NAME...} that need no variables.
#pragma once

#include <string>
#include <string_view>

#include "viewer/check/shell/variables.h"

namespace rankscope::check::shell {

bool matches(const std::string& pattern, const std::string& text);

// As #, ##, % and %% do.
std::string trim(const std::string& value, const std::string& pattern, bool from_end, bool longest);

// As / does. `mode` is '/' for every match, '#' or '%' for one at an end, and 0 for the first.
std::string replace(const std::string& value, const std::string& pattern, const std::string& with,
                    char mode);

// The words of {1..4} or {a,b}, with what stands around them; otherwise just `word`.
Words expand_braces(std::string_view word);

}  // namespace rankscope::check::shell
