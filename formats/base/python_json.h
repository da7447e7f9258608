// Python's json module writes NaN, Infinity and -Infinity, as in Mamba's time_step_limit. JSON has
// no such words.
#pragma once

#include <string>
#include <string_view>

namespace rankscope::text {

// Turns each into a string that starts with NUL, so that a strict parser takes it.
std::string quote_non_finite(std::string_view json);

// Undoes that, in what a serialiser has made of the result.
std::string unquote_non_finite(std::string json);

}  // namespace rankscope::text
