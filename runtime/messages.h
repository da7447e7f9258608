// What rankscope-train says when it does not succeed.
#pragma once

#include <string>
#include <string_view>

namespace rankscope::runtime {

inline constexpr int exit_failed = 1;
inline constexpr int exit_bad_input = 2;
inline constexpr int exit_interrupted = 130;

// Starts every error, which lets the launcher tell the ranks' lines from mpirun's.
inline constexpr std::string_view error_prefix = "rankscope train: ";

// Writes one line to standard error, with control characters escaped.
void print_error(std::string_view message);

// Adds where to look next to the message of a failed run. `trace` is empty if none was recorded.
std::string with_advice(std::string_view message, const std::string& trace);

}  // namespace rankscope::runtime
