#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace rankscope::text {

// A file of the user's, mapped read-only. Copies share the mapping.
class MappedFile {
 public:
  // Throws InputError for a missing or unreadable file, a folder, a pipe, or a Git LFS or
  // git-annex pointer in place of the content.
  explicit MappedFile(const std::filesystem::path& path);

  // Maps an open file, which the caller may then close. `name` is for messages.
  MappedFile(int descriptor, const std::filesystem::path& name);

  [[nodiscard]] std::string_view bytes() const { return {data_.get(), size_}; }

  // Takes the pages that were read out of the process's memory. They come back when read again.
  void release_pages() const;

 private:
  std::shared_ptr<const char> data_;
  size_t size_ = 0;
};

// Throws InputError("NAME: PROBLEM"), made safe for a terminal.
[[noreturn]] void refuse(const std::filesystem::path& name, std::string_view problem);

// What the first bytes say that a file is, such as "gzip data"; or empty if they say nothing.
std::string_view recognise_binary_format(std::string_view bytes);

}  // namespace rankscope::text
