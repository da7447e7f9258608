// Opens the runs that a command names.
#pragma once

#include <fmt/format.h>

#include "formats/base/terminal.h"
#include "viewer/import/open.h"

namespace rankscope::cli {

inline void warn(std::string_view message) {
  fmt::print(stderr, "rankscope: {}\n", text::printable(message));
}

// From a path or a recognised source. Says on standard error what had to be left out.
template <typename Source>
imports::OpenTrace open_trace(const Source& source) {
  imports::OpenTrace trace(source);
  for (const std::string& warning : trace.origin().warnings) warn(warning);
  return trace;
}

}  // namespace rankscope::cli
