#include "runtime/messages.h"

#include <fmt/format.h>

#include <cstdio>

#include "formats/base/terminal.h"

namespace rankscope::runtime {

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
                     text::shell_word(trace));
}

}  // namespace rankscope::runtime
