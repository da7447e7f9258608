// Finds log files and streams them as UTF-8.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace rankscope::logs {

// The files under a folder that may be logs, in order of name.
std::vector<std::filesystem::path> find_logs(const std::filesystem::path& folder);

// Plain or gzip; UTF-8 or UTF-16. Unlike text::TextFile, it takes pipes, holds one block at a time
// and reads on past damage, since a dying job leaves half-written text.
class Source {
 public:
  // "-" is standard input. Throws InputError if it cannot be opened.
  explicit Source(const std::filesystem::path& path);

  // Returns how many bytes it wrote, and 0 only at the end. `room` is at least 64 KiB.
  size_t read(char* into, size_t room);

  // Such as "a zip archive", if the first bytes say so.
  [[nodiscard]] std::string_view other_format() const { return other_format_; }
  [[nodiscard]] bool looks_binary() const { return looks_binary_; }
  [[nodiscard]] bool near_end() const;
  // Why reading stopped early; empty if it did not.
  [[nodiscard]] const std::string& damage() const { return damage_; }

 private:
  size_t read_raw(char* into, size_t room);
  size_t read_wide(char* into, size_t room);

  std::unique_ptr<gzFile_s, int (*)(gzFile_s*)> file_;
  int64_t size_ = -1;
  std::string held_;  // read, and not yet handed on
  std::string_view other_format_;
  std::string damage_;
  bool wide_ = false;
  bool big_endian_ = false;
  bool returns_end_lines_ = false;
  bool looks_binary_ = false;
  bool ended_ = false;
};

}  // namespace rankscope::logs
