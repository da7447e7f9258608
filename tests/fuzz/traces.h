// Shared by the targets that end in a trace.
#pragma once

#include <filesystem>
#include <vector>

#include "formats/trace/trace.pb.h"

namespace rankscope::fuzz {

trace::Header sample_header();
std::vector<trace::Record> sample_records();

// Opens the trace and decodes all of it. Returns whether it is free of damage.
bool read_trace(const std::filesystem::path& folder);

}  // namespace rankscope::fuzz
