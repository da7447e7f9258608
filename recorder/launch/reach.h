// Which ranks a recording reached, judged by the files that they left.
#pragma once

#include <filesystem>
#include <string>

namespace rankscope::launch {

// Where processes agree on attempt numbers: `attemptN` is a link whose text is the world size.
inline constexpr const char* claims_folder = ".rankscope-attempts";

// Lines for the user, with what to do if ranks are missing.
std::string describe_reach(const std::filesystem::path& folder);

}  // namespace rankscope::launch
