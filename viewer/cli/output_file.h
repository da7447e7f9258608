// Report files that the user names.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace rankscope::cli {

// Refuses, before a long analysis, a path that cannot be written or that would replace an input or
// another output. An empty path passes. Throws InputError.
void check_output(const std::filesystem::path& path,
                  const std::vector<std::filesystem::path>& other_files);

// Throws InputError.
void write_output(const std::filesystem::path& path, std::string_view text);

}  // namespace rankscope::cli
