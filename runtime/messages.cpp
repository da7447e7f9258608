#include "runtime/messages.h"

#include <fmt/format.h>

#include <cstdio>

#include "formats/text/terminal.h"

namespace rankscope::runtime {
namespace {

// So that the advice can be pasted into a shell.
std::string shell_word(const std::string& word) {
  constexpr const char* plain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
  if (word.find_first_not_of(plain) == std::string::npos) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return quoted + "'";
}

}  // namespace

void print_error(std::string_view message) {
  std::fflush(stdout);
  std::fputs(fmt::format("{}{}\n", error_prefix, text::printable(message)).c_str(), stderr);
}

std::string with_advice(std::string_view message, const std::string& trace) {
  if (trace.empty()) {
    return fmt::format("{}. To find the cause, add --trace DIR and run `rankscope explain DIR`",
                       message);
  }
  return fmt::format("{}. To find the cause, run `rankscope explain {}`", message,
                     shell_word(trace));
}

}  // namespace rankscope::runtime
