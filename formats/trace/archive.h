// A trace folder as one .tar.gz file, and scratch folders to make and unpack one in.
#pragma once

#include <filesystem>
#include <string_view>

namespace rankscope::trace {

// A new folder that only this user can read, removed with all that it holds.
class ScratchFolder {
 public:
  // Throws InputError. An empty `parent` means TMPDIR.
  explicit ScratchFolder(std::filesystem::path parent = {});
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// Packs the folder's segments and rings, without owners or dates. Throws InputError.
void pack_archive(const std::filesystem::path& folder, const std::filesystem::path& archive);

// Whether these first decompressed bytes are those of such an archive.
bool starts_archive(std::string_view bytes);

// Writes only segments and rings, under names of its own making. Throws InputError.
void unpack_archive(const std::filesystem::path& archive, const std::filesystem::path& folder);

}  // namespace rankscope::trace
