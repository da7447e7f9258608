#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace rankscope::checkpoint {

// A new file that is removed again unless it is finished. Failures throw InputError.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(int64_t offset, std::string_view bytes);
  void finish();

 private:
  [[noreturn]] void fail(int error) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
  bool finished_ = false;
};

}  // namespace rankscope::checkpoint
