#include "viewer/cli/output_file.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

#include "formats/base/input_error.h"
#include "formats/trace/folder.h"

namespace rankscope::cli {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const fs::path& path, std::string_view reason) {
  throw InputError(fmt::format("cannot write {}: {}", path.string(), reason));
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path), error);
  return error ? fs::absolute(path) : whole;
}

}  // namespace

void check_output(const fs::path& path, const std::vector<fs::path>& other_files) {
  if (path.empty()) return;
  const fs::path target = resolved(path);
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) refuse(path, "it is a folder");
  if (target.extension() == trace::segment_extension || target.extension() == trace::ring_extension)
    refuse(path, "that is the name of a trace's file");
  for (const fs::path& other : other_files) {
    if (!other.empty() && resolved(other) == target)
      refuse(path, "an input or another option names the same file");
  }
  const fs::path checked = fs::exists(path, ignored) ? path : target.parent_path();
  if (access(checked.c_str(), W_OK) != 0)
    refuse(path, errno == ENOENT ? "its folder does not exist" : std::strerror(errno));
}

void write_output(const fs::path& path, std::string_view text) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) refuse(path, std::strerror(errno));
  int error = std::fwrite(text.data(), 1, text.size(), file) == text.size() ? 0 : errno;
  if (std::fclose(file) != 0 && error == 0) error = errno;
  if (error != 0) refuse(path, std::strerror(error));
}

}  // namespace rankscope::cli
