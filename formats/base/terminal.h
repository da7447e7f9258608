#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace rankscope::text {

// Makes users' text safe to print on one line. Control characters (newline and tab too), C1 codes,
// line separators, bidirectional controls and invalid UTF-8 become escapes such as \n, \x1b and
// \u202e. Every script is kept, and so are backslashes: applying this twice changes nothing more.
std::string printable(std::string_view text);

// The printable form of at most the first `max_bytes`, with "..." if there was more.
std::string excerpt(std::string_view text, size_t max_bytes = 60);

// One word of a POSIX shell command, for commands that a message suggests.
std::string shell_word(std::string_view text);

}  // namespace rankscope::text
