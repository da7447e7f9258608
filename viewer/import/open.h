// Opens whatever a user names as a trace: Rankscope's own, or another tool's files.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "formats/base/scratch_folder.h"
#include "formats/trace/reader.h"
#include "viewer/import/recognise.h"

namespace rankscope::imports {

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
