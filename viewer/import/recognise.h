// Tells by their content what a user's files are.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace rankscope::imports {

enum class Format { unknown, trace, profiler, flight_recorder, bundle };

// "PyTorch profiler trace".
std::string_view name_of(Format format);

struct Source {
  std::filesystem::path path;
  Format format = Format::unknown;
  std::vector<std::filesystem::path> files;  // of that format, by name; none for a trace
  bool has_other_files = false;
};

// Reads only the start of each file, and nothing of a pipe. What cannot be read is `unknown`.
// `preferred` decides for a folder that holds several formats; a trace always wins.
Source recognise(const std::filesystem::path& path, Format preferred = Format::profiler);

// Several files of one format, as a shell's pattern gives them. Any mixture is `unknown`.
Source recognise(const std::vector<std::filesystem::path>& paths, Format preferred);

}  // namespace rankscope::imports
