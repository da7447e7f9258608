// Convert other tools' files into a trace in `folder`. Both return warnings about what was left
// out, and throw InputError.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace rankscope::imports {

// One dump a rank.
std::vector<std::string> import_flight_recorder_dumps(
    const std::vector<std::filesystem::path>& files, const std::filesystem::path& folder);

// Several files of one rank are its successive windows. Memory does not grow with their events.
std::vector<std::string> import_profiler_traces(const std::vector<std::filesystem::path>& files,
                                                const std::filesystem::path& folder);

}  // namespace rankscope::imports
