// Tells by their content what a user's files are.
#include <absl/strings/match.h>
#include <algorithm>
#include <map>
#include <set>

#include "formats/base/input_error.h"
#include "formats/base/input_stream.h"
#include "formats/trace/archive.h"
#include "formats/trace/folder.h"
#include "viewer/import/open.h"
#include "viewer/import/plain.h"
#include "viewer/import/torch_names.h"

namespace rankscope::imports {
namespace {

namespace fs = std::filesystem;

struct Guess {
  Format format = Format::unknown;
  bool pickle = false;
};

Guess guess(const fs::path& file) try {
  InputStream input(file);
  const std::string_view start = input.read().substr(0, 1 << 16);
  const auto has = [&](std::string_view word) { return absl::StrContains(start, word); };
  if (trace::starts_archive(start)) return {Format::bundle};
  const bool dump = has("pg_config") || has("pg_status") || has("profiling_name");
  if (starts_pickle(start)) return {dump ? Format::flight_recorder : Format::unknown, true};
  const size_t first = start.find_first_not_of(" \t\r\n");
  if (first == start.npos || start[first] != '{') return {};
  if (has("\"traceEvents\"") ||
      (has("\"schemaVersion\"") && (has("\"deviceProperties\"") || has("\"distributedInfo\""))))
    return {Format::profiler};
  return {has("\"pg_config\"") || has("\"profiling_name\"") ? Format::flight_recorder
                                                            : Format::unknown};
} catch (const InputError&) {
  return {};
}

Source recognise_folder(const fs::path& folder, Format preferred) {
  std::vector<fs::path> files;
  std::error_code error;
  size_t entries = 0;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error), ++entries) {
    const std::string extension = entry->path().extension();
    if (extension == trace::segment_extension || extension == trace::ring_extension)
      return {folder, Format::trace};
    std::error_code vanished;
    if (entry->is_regular_file(vanished)) files.push_back(entry->path());
  }
  std::ranges::sort(files);
  std::map<Format, std::vector<fs::path>> found;
  size_t pickles = 0;
  for (const fs::path& file : files) {
    const Guess one = guess(file);
    found[one.format].push_back(file);
    pickles += one.pickle ? 1 : 0;
  }
  if (pickles > 0 && pickles == files.size() && !found.contains(Format::flight_recorder))
    return {folder, Format::flight_recorder, files};
  for (const Format format : {preferred, Format::profiler, Format::flight_recorder}) {
    if (!found.contains(format)) continue;
    // A file named like the others is one of them, even if its rank died while writing it.
    std::set<std::string> patterns;
    for (const fs::path& file : found[format]) patterns.insert(without_digits(file));
    for (const fs::path& file : found[Format::unknown]) {
      if (patterns.contains(without_digits(file))) found[format].push_back(file);
    }
    std::ranges::sort(found[format]);
    return {folder, format, found[format], found[format].size() < entries};
  }
  return {folder};
}

}  // namespace

std::string_view name_of(Format format) {
  constexpr std::string_view names[] = {"unknown file", "trace", "PyTorch profiler trace",
                                        "Flight Recorder dump", "bundle"};
  return names[static_cast<size_t>(format)];
}

Source recognise(const fs::path& path, Format preferred) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return recognise_folder(path, preferred);
  if (!fs::is_regular_file(path, ignored) || path == "-") return {path};
  const Guess one = guess(path);
  return {path, one.pickle ? Format::flight_recorder : one.format, {path}};
}

Source recognise(const std::vector<fs::path>& paths, Format preferred) {
  if (paths.size() == 1) return recognise(paths.front(), preferred);
  Source all{paths.front()};
  for (const fs::path& path : paths) {
    const Source one = recognise(path, preferred);
    const bool by_rank = one.format == Format::profiler || one.format == Format::flight_recorder;
    if (!by_rank || (!all.files.empty() && one.format != all.format)) return {path};
    all.format = one.format;
    all.files.insert(all.files.end(), one.files.begin(), one.files.end());
  }
  return all;
}

}  // namespace rankscope::imports
