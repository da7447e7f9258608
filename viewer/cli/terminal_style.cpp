#include "viewer/cli/terminal_style.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace rankscope::cli {

report::TextStyle terminal_style(bool verbose) {
  report::TextStyle style{.verbose = verbose};
  if (isatty(STDOUT_FILENO) == 0) return style;
  const char* terminal = std::getenv("TERM");
  style.colour = std::getenv("NO_COLOR") == nullptr && terminal != nullptr &&
                 std::string_view(terminal) != "dumb";
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
    style.width = std::min<size_t>(size.ws_col, 120);
  return style;
}

}  // namespace rankscope::cli
