#include "viewer/cli/output.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"
#include "formats/trace/folder.h"

namespace rankscope::cli {
namespace {

namespace fs = std::filesystem;

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path), error);
  return error ? fs::absolute(path) : whole;
}

}  // namespace

report::TextStyle terminal_style(bool verbose) {
  report::TextStyle style{.verbose = verbose};
  if (isatty(STDOUT_FILENO) == 0) return style;
  const char* terminal = std::getenv("TERM");
  style.colour = std::getenv("NO_COLOR") == nullptr && terminal != nullptr &&
                 std::string_view(terminal) != "dumb";
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
    style.width = std::min<size_t>(size.ws_col, 120);
  return style;
}

void warn(std::string_view message) {
  fmt::print(stderr, "rankscope: {}\n", text::printable(message));
}

void refuse_output(const fs::path& path, std::string_view reason) {
  throw InputError(fmt::format("cannot write {}: {}", path.string(), reason));
}

void check_output(const fs::path& path, const std::vector<fs::path>& other_files) {
  if (path.empty()) return;
  const fs::path target = resolved(path);
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) refuse_output(path, "it is a folder");
  if (target.extension() == trace::segment_extension || target.extension() == trace::ring_extension)
    refuse_output(path, "that is the name of a trace's file");
  for (const fs::path& other : other_files) {
    if (!other.empty() && resolved(other) == target)
      refuse_output(path, "an input or another option names the same file");
  }
  const fs::path checked = fs::exists(path, ignored) ? path : target.parent_path();
  if (access(checked.c_str(), W_OK) != 0)
    refuse_output(path, errno == ENOENT ? "its folder does not exist" : std::strerror(errno));
}

void write_output(const fs::path& path, std::string_view text) {
  std::FILE* file = std::fopen(path.c_str(), "wb");
  if (file == nullptr) refuse_output(path, std::strerror(errno));
  int error = std::fwrite(text.data(), 1, text.size(), file) == text.size() ? 0 : errno;
  if (std::fclose(file) != 0 && error == 0) error = errno;
  if (error != 0) refuse_output(path, std::strerror(error));
}

}  // namespace rankscope::cli
