// Names the likely cause of a failure from the text that the job printed.
#pragma once

#include <filesystem>
#include <vector>

#include "viewer/findings/report.h"

namespace rankscope::logs {

// Each path is a file, which may be compressed or a pipe; a folder, which is searched for logs; or
// "-" for standard input. Together they are one job. Memory does not grow with their size.
//
// Throws InputError if a path cannot be read, is binary data, or is a folder without text.
analysis::Report explain_logs(const std::vector<std::filesystem::path>& paths);

}  // namespace rankscope::logs
