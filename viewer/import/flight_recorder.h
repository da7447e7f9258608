// Converts Flight Recorder dumps, one a rank, into a trace.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace rankscope::imports {

// Returns a warning for each file that was left out. Throws InputError.
std::vector<std::string> import_flight_recorder_dumps(
    const std::vector<std::filesystem::path>& files, const std::filesystem::path& folder);

}  // namespace rankscope::imports
