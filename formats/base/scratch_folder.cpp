#include "formats/base/scratch_folder.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "formats/base/input_error.h"

namespace rankscope {

std::filesystem::path temporary_folder() {
  const char* named = std::getenv("TMPDIR");
  return named != nullptr && *named != '\0' ? named : "/tmp";
}

ScratchFolder::ScratchFolder(const std::filesystem::path& parent) {
  std::string name = parent / ".rankscope-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    const char* reason = std::strerror(errno);
    throw InputError("cannot make a scratch folder in " + parent.string() + ": " + reason);
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace rankscope
