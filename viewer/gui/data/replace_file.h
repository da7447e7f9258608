#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace rankscope::gui {

// A reader sees the old contents or the new, never a part. After a failure, the old ones stay.
inline void replace_file(const std::filesystem::path& path, std::string_view text) {
  const std::filesystem::path draft = path.string() + "." + std::to_string(getpid());
  std::ofstream file(draft, std::ios::binary);
  file << text;
  file.close();
  std::error_code error;
  if (file) std::filesystem::rename(draft, path, error);
  if (!file || error) std::filesystem::remove(draft, error);
}

}  // namespace rankscope::gui
