// Opens the runs that a command names.
#pragma once

#include "viewer/cli/output.h"
#include "viewer/import/open.h"

namespace rankscope::cli {

// From a path or a recognised source. Says on standard error what had to be left out.
template <typename Source>
imports::OpenTrace open_trace(const Source& source) {
  imports::OpenTrace trace(source);
  for (const std::string& warning : trace.origin().warnings) warn(warning);
  return trace;
}

}  // namespace rankscope::cli
