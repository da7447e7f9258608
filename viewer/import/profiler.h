// Converts PyTorch profiler traces into a trace, in memory that does not grow with their events.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace rankscope::imports {

// Several files of one rank are taken as its successive windows. Returns warnings about what was
// left out. Throws InputError.
std::vector<std::string> import_profiler_traces(const std::vector<std::filesystem::path>& files,
                                                const std::filesystem::path& folder);

}  // namespace rankscope::imports
