#pragma once

#include <filesystem>
#include <vector>

#include "viewer/logs/log.h"

namespace rankscope::logs {

// Reads each file once, a block at a time. Takes and throws what explain_logs does.
Log scan_logs(const std::vector<std::filesystem::path>& paths);

}  // namespace rankscope::logs
