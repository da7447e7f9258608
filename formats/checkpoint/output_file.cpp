#include "formats/checkpoint/output_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "formats/base/mapped_file.h"

namespace rankscope::checkpoint {

OutputFile::OutputFile(std::filesystem::path path) : path_(std::move(path)) {
  // Truncating would pull the pages from under anyone who maps the old file.
  std::error_code ignored;
  if (std::filesystem::is_regular_file(path_, ignored)) unlink(path_.c_str());
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail(errno);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!finished_) unlink(path_.c_str());
}

void OutputFile::write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) fail(written < 0 ? errno : ENOSPC);
    bytes.remove_prefix(written);
    offset += written;
  }
}

void OutputFile::finish() {
  // NFS reports a full disk only here.
  if (close(std::exchange(descriptor_, -1)) != 0) fail(errno);
  finished_ = true;
}

void OutputFile::fail(int error) const {
  text::refuse(path_, "cannot write it: " + std::generic_category().message(error));
}

}  // namespace rankscope::checkpoint
