// Writes a trace's records as JSON Lines.
#pragma once

#include <cstdio>
#include <optional>
#include <string>

#include "formats/trace/reader.h"

namespace rankscope::report {

struct DumpFilter {
  std::optional<int64_t> rank;
  std::optional<int64_t> step;
  std::string site;  // a shell pattern
  std::string kind;  // the name of a field of `Record.body`
};

// One object a record: `rank`, `attempt`, `stream` and `type`, then its fields as trace.proto names
// them. A `values` fragment has its `elements` decoded. Throws InputError for an unknown kind.
void dump(const trace::Reader& trace, const DumpFilter& filter, std::FILE* out);

}  // namespace rankscope::report
