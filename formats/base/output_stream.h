#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

struct archive;  // NOLINT(readability-identifier-naming): libarchive's

namespace rankscope {

// A new file that is written from start to end. It holds no owner and no date. Failures throw
// InputError.
class OutputStream {
 public:
  enum class Format : uint8_t { by_name, tar_gz };  // by_name: gzip if it ends in .gz, else plain

  explicit OutputStream(const std::filesystem::path& path, Format format = Format::by_name);

  // Of a tar file. Exactly `size` bytes must follow.
  void begin_member(const std::string& name, uint64_t size);
  void write(std::string_view bytes);
  void finish();

 private:
  void check(bool succeeded) const;

  std::string name_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;
};

}  // namespace rankscope
