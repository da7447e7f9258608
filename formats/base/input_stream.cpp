// zlib undoes gzip, and passes other data on to libarchive. libarchive's own gzip reader (3.8)
// checks no CRC, and drops up to 64 KiB before a cut: the part of a log that matters most.
#include "formats/base/input_stream.h"

#include <archive.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "formats/base/mapped_file.h"

namespace rankscope {
namespace {

constexpr unsigned block_bytes = 64 << 10;
// What logs are taken to shrink by.
constexpr int64_t compression_ratio = 64;

}  // namespace

InputStream::InputStream(const std::filesystem::path& path)
    : file_(path == "-" ? gzdopen(dup(STDIN_FILENO), "rb") : gzopen(path.c_str(), "rbe"), gzclose),
      archive_(nullptr, archive_read_free) {
  if (!file_) text::refuse(path, std::strerror(errno));
  struct stat status{};
  if ((path == "-" ? fstat(STDIN_FILENO, &status) : stat(path.c_str(), &status)) == 0 &&
      S_ISREG(status.st_mode))
    file_bytes_ = status.st_size;
  // zlib reads straight into a buffer of twice this size.
  gzbuffer(file_.get(), block_bytes / 2);
  buffer_.resize(block_bytes);

  archive_.reset(archive_read_new());
  for (const auto enable : {archive_read_support_filter_zstd, archive_read_support_filter_xz,
                            archive_read_support_filter_bzip2, archive_read_support_format_raw,
                            archive_read_support_format_empty}) {
    // With a warning, libarchive would run an external program.
    if (enable(archive_.get()) != ARCHIVE_OK)
      text::refuse(path, "reading it needs a libarchive built with zstd, xz and bzip2");
  }
  const auto pull = [](archive* /*reader*/, void* self, const void** block) {
    auto& stream = *static_cast<InputStream*>(self);
    *block = stream.buffer_.data();
    return static_cast<la_ssize_t>(stream.read_directly(stream.buffer_.data(), block_bytes));
  };
  check(archive_read_open(archive_.get(), this, nullptr, pull, nullptr));
  archive_entry* entry = nullptr;
  if (archive_) check(archive_read_next_header(archive_.get(), &entry));
}

bool InputStream::can_read_directly() const {
  return archive_ && archive_filter_count(archive_.get()) == 1 && !decoder_.converts();
}

size_t InputStream::read_directly(char* into, size_t room) {
  if (file_ended_) return 0;
  const int got = gzread(file_.get(), into, static_cast<unsigned>(room));
  file_ended_ = got != static_cast<int>(room);
  int code = Z_OK;
  if (file_ended_) gzerror(file_.get(), &code);
  read_failed_ = code == Z_ERRNO;
  if (code != Z_OK) {
    damage_ = read_failed_          ? std::strerror(errno)
              : code == Z_BUF_ERROR ? "the gzip data is cut short"
                                    : "the gzip data is damaged";
  }
  return std::max(got, 0);
}

void InputStream::check(int status) {
  if (status == ARCHIVE_OK) return;
  if (status != ARCHIVE_EOF && damage_.empty())
    damage_ = "the compressed data is cut short or damaged";
  archive_.reset();
}

std::string_view InputStream::read() {
  while (true) {
    const void* block = nullptr;
    size_t size = 0;
    la_int64_t offset = 0;
    if (archive_) check(archive_read_data_block(archive_.get(), &block, &size, &offset));
    if (!archive_) return decoder_.decode("");
    const std::string_view text = decoder_.decode({static_cast<const char*>(block), size});
    if (!text.empty()) return text;
  }
}

int64_t InputStream::bytes_left() const {
  if (file_ended_ || !archive_) return 0;
  if (file_bytes_ < 0) return INT64_MAX;
  const bool plain = gzdirect(file_.get()) != 0 && archive_filter_count(archive_.get()) == 1;
  return (file_bytes_ - gzoffset(file_.get())) * (plain ? 1 : compression_ratio);
}

}  // namespace rankscope
