#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "formats/base/input_stream.h"

namespace rankscope::imports {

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

  InputStream input_;
  std::filesystem::path path_;
  std::string_view rest_;
  std::string value_;
};

}  // namespace rankscope::imports
