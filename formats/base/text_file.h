// The one place that decodes users' text.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "formats/base/mapped_file.h"

namespace rankscope::text {

inline constexpr std::string_view utf8_byte_order_mark = "\xef\xbb\xbf";

// A text file as UTF-8 with LF line ends, whether it was saved as UTF-8, UTF-16 or UTF-32, with or
// without a byte order mark, and with LF, CRLF or CR. Other 8-bit encodings pass through as bytes.
//
// A file that needs no change is mapped. Any other is converted: in memory up to `memory_limit`
// bytes, and beyond that into an unnamed file under TMPDIR.
class TextFile {
 public:
  // Throws InputError as MappedFile does, and for binary data or broken UTF-16.
  explicit TextFile(const std::filesystem::path& path, size_t memory_limit = size_t{16} << 20);

  [[nodiscard]] std::string_view text() const {
    return mapped_ ? mapped_->bytes().substr(skipped_) : converted_;
  }

  void release_pages() const {
    if (mapped_) mapped_->release_pages();
  }

 private:
  std::optional<MappedFile> mapped_;
  size_t skipped_ = 0;
  std::string converted_;
};

// All of a file that is used whole. One over the limit is refused unread, with `advice` added.
std::string read_text(const std::filesystem::path& path, size_t most_mebibytes,
                      std::string_view advice = {});

// Of the line that holds byte `offset`, counted from 1.
int64_t line_number(std::string_view text, size_t offset);

}  // namespace rankscope::text
