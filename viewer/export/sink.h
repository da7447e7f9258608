// A new file that is written from start to end.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace rankscope::exports {

// Compresses if the name ends in .gz. Failures throw InputError.
class Sink {
 public:
  explicit Sink(const std::filesystem::path& path);
  void write(std::string_view bytes);
  void finish();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
};

// A JSON string. Control characters and invalid UTF-8 show as the escapes of a terminal report.
std::string json_text(std::string_view text);

}  // namespace rankscope::exports
