#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "formats/base/mapped_file.h"

namespace rankscope::text {

// A text file as valid UTF-8 with LF line ends. It may be in any encoding that a Decoder takes, and
// end its lines with LF, CRLF or CR.
//
// A file that needs no change is mapped. Any other is converted: in memory up to `memory_limit`
// bytes, and beyond that into an unnamed file under TMPDIR.
class TextFile {
 public:
  // Throws InputError as MappedFile does, and for binary data or an invalid character.
  explicit TextFile(const std::filesystem::path& path, size_t memory_limit = size_t{16} << 20);

  [[nodiscard]] std::string_view text() const { return file_.bytes().substr(mark_bytes_); }
  void release_pages() const { file_.release_pages(); }

 private:
  MappedFile file_;
  size_t mark_bytes_ = 0;
};

// All of a file that is used whole. One over the limit is refused unread, with `advice` added.
std::string read_text(const std::filesystem::path& path, size_t most_mebibytes,
                      std::string_view advice = {});

// Of the line that holds byte `offset`, counted from 1.
int64_t line_number(std::string_view text, size_t offset);

}  // namespace rankscope::text
