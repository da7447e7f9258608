#include "viewer/export/sink.h"

#include <fmt/format.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"

namespace rankscope::exports {

Sink::Sink(const std::filesystem::path& path)
    : path_(path), file_(gzopen(path.c_str(), path.extension() == ".gz" ? "wb3" : "wbT"), gzclose) {
  if (!file_) fail();
  gzbuffer(file_.get(), 1 << 16);
}

void Sink::write(std::string_view bytes) {
  if (gzfwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size()) fail();
}

void Sink::finish() {
  if (gzclose(file_.release()) != Z_OK) fail();
}

void Sink::fail() const {
  throw InputError(
      fmt::format("cannot write {}: {}", path_.filename().string(), std::strerror(errno)));
}

std::string json_text(std::string_view text) {
  std::string out = "\"";
  for (const char c : text::printable(text)) {
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out + '"';
}

}  // namespace rankscope::exports
