// Opens whatever a user names as a trace: Rankscope's own, or another tool's files.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "formats/base/scratch_folder.h"
#include "formats/trace/reader.h"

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

struct Imported {
  Format format = Format::trace;
  // Files or events that could not be read and were left out, one line each.
  std::vector<std::string> warnings;
};

// Writes a trace into `folder`. If it throws InputError, the folder is as it was.
Imported import_into(const Source& source, const std::filesystem::path& folder, bool overwrite);

// A trace folder is read in place. Profiler traces, Flight Recorder dumps and bundles are converted
// into a folder under TMPDIR, which lasts as long as this object. Moving keeps `reader()` in place.
class OpenTrace {
 public:
  // Throws InputError. `preferred` decides for a folder that holds several formats.
  explicit OpenTrace(const std::filesystem::path& path, Format preferred = Format::profiler);
  explicit OpenTrace(const Source& source);

  [[nodiscard]] const trace::Reader& reader() const { return *reader_; }
  [[nodiscard]] const Imported& origin() const { return origin_; }

 private:
  std::unique_ptr<ScratchFolder> scratch_;
  std::unique_ptr<trace::Reader> reader_;
  Imported origin_;
};

}  // namespace rankscope::imports
