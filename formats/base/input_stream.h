#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "formats/base/decoder.h"

struct archive;   // NOLINT(readability-identifier-naming): libarchive's
struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace rankscope {

// Reads a file or a pipe from start to end, in constant memory. It undoes gzip, zstd, xz and bzip2,
// known by their content, and passes the result through a text::Decoder.
class InputStream {
 public:
  // "-" is standard input. Throws InputError if it cannot be opened.
  explicit InputStream(const std::filesystem::path& path);
  // libarchive holds its address.
  InputStream(const InputStream&) = delete;
  InputStream& operator=(const InputStream&) = delete;

  // The next block, valid until the next call. Empty only at the end, or at damage.
  std::string_view read();

  // Saves a copy: once read() has been called, and if `can_read_directly`, this gives the next
  // bytes. Fewer than `room` come only at the end.
  size_t read_directly(char* into, size_t room);
  [[nodiscard]] bool can_read_directly() const;

  // Why reading stopped early; empty if it did not.
  [[nodiscard]] const std::string& damage() const { return damage_; }
  // The damage is an error of the system, and no fault of the data.
  [[nodiscard]] bool read_failed() const { return read_failed_; }
  // An estimate of what is still to come. For a pipe, INT64_MAX until its end.
  [[nodiscard]] int64_t bytes_left() const;

 private:
  void check(int status);

  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;  // null after its end
  int64_t file_bytes_ = -1;                              // -1 for a pipe
  std::string buffer_;
  text::Decoder decoder_;
  std::string damage_;
  bool read_failed_ = false;
  bool file_ended_ = false;
};

}  // namespace rankscope
