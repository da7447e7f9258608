// Reads a user's file from start to end, in constant memory.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/base/text_file.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace rankscope::imports {

// Undoes gzip, and turns uncompressed UTF-16 or UTF-32 into UTF-8. Failures throw InputError.
class Input {
 public:
  explicit Input(const std::filesystem::path& path);

  // The next bytes, valid until the next call; none at the end, or where gzip data is damaged.
  std::string_view read();

 private:
  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::filesystem::path path_;
  std::optional<text::TextFile> wide_;
  std::string buffer_;
  bool started_ = false;
};

// Cuts JSON into values without parsing them, so that a huge array is parsed an element at a time
// and one broken element does not cost the rest.
class JsonScanner {
 public:
  static constexpr size_t most_value_bytes = size_t{64} << 20;

  explicit JsonScanner(const std::filesystem::path& path) : input_(path), path_(path) {}

  // Passes the next sign if it is this one.
  bool take(char sign);
  // The next value's text, valid until the next call; null if the file ends first.
  const std::string* value();

 private:
  bool skip_blanks();

  Input input_;
  std::filesystem::path path_;
  std::string_view rest_;
  std::string value_;
};

}  // namespace rankscope::imports
