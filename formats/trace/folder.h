// The files of a trace folder.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::trace {

inline constexpr std::string_view segment_extension = ".rseg";
inline constexpr std::string_view ring_extension = ".ring";

// Both sorted by name.
struct TraceFiles {
  std::vector<std::filesystem::path> segments;
  std::vector<std::filesystem::path> rings;
};

// There, written data stays in this host's cache, unseen by other hosts and lost with this one.
bool is_network_file_system(const std::filesystem::path& folder);

// Throws InputError if `folder` is missing, is not a folder or cannot be read.
TraceFiles list_trace_files(const std::filesystem::path& folder);

// Makes `folder` ready for a new run. Call it once, before the ranks start. Throws InputError if it
// can be no folder, or holds a trace that may not or cannot be deleted. Overwriting deletes
// segments and rings, and nothing else. Returns why it cannot be written, or nothing: that stops no
// job.
std::string prepare_trace_folder(const std::filesystem::path& folder, bool overwrite);

}  // namespace rankscope::trace
