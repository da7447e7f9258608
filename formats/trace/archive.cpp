#include "formats/trace/archive.h"

#include <fmt/format.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "formats/base/input_error.h"
#include "formats/trace/file.h"
#include "formats/trace/folder.h"

namespace rankscope::trace {
namespace {

namespace fs = std::filesystem;

using GzipFile = std::unique_ptr<gzFile_s, int (*)(gzFile)>;

constexpr size_t block_bytes = 512;
constexpr size_t copy_bytes = size_t{1} << 20;
constexpr std::string_view inner_folder = "rankscope-bundle/";
// Segments are compressed already, so a real archive unpacks to about its own size.
constexpr uint64_t most_growth = 64;

// Offsets in a ustar header.
constexpr size_t name_bytes = 100;
constexpr size_t mode_at = 100;
constexpr size_t size_at = 124;
constexpr size_t checksum_at = 148;
constexpr size_t magic_at = 257;

uint64_t padded(uint64_t bytes) { return (bytes + block_bytes - 1) / block_bytes * block_bytes; }

std::string tar_header(const std::string& name, uint64_t size) {
  std::string header(block_bytes, '\0');
  const auto put = [&](size_t at, std::string_view text) { header.replace(at, text.size(), text); };
  put(0, name.substr(0, name_bytes));
  put(mode_at, fmt::format("{0:07o}{1}{2:07o}{1}{2:07o}{1}{3:011o}{1}{2:011o}{1}        0", 0644,
                           '\0', 0, size));
  put(magic_at, fmt::format("ustar{}00", '\0'));
  unsigned sum = 0;
  for (const unsigned char byte : header) sum += byte;
  put(checksum_at, fmt::format("{:06o}{}", sum, '\0'));
  return header;
}

}  // namespace

ScratchFolder::ScratchFolder(fs::path parent) {
  if (parent.empty()) {
    const char* named = std::getenv("TMPDIR");
    parent = named != nullptr && *named != '\0' ? named : "/tmp";
  }
  std::string name = parent / ".rankscope-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw InputError(fmt::format("cannot make a scratch folder in {}: {}", parent.string(),
                                 std::strerror(errno)));
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void pack_archive(const fs::path& folder, const fs::path& archive) {
  const auto fail = [&] {
    throw InputError(fmt::format("cannot write {}: {}", archive.string(), std::strerror(errno)));
  };
  GzipFile out(gzopen(archive.c_str(), "wb1"), gzclose);
  if (!out) fail();
  const auto write = [&](const void* data, size_t size) {
    if (size > 0 && gzwrite(out.get(), data, static_cast<unsigned>(size)) == 0) fail();
  };
  const std::array<char, 2 * block_bytes> zeros{};
  std::vector<uint8_t> buffer(copy_bytes);
  const TraceFiles files = list_trace_files(folder);
  for (const auto* list : {&files.segments, &files.rings}) {
    for (const fs::path& path : *list) {
      const File file = File::open(path);
      const uint64_t size = file.size();
      write(tar_header(std::string(inner_folder) + path.filename().string(), size).data(),
            block_bytes);
      for (uint64_t at = 0; at < size; at += copy_bytes)
        write(buffer.data(), file.read(at, buffer));
      write(zeros.data(), padded(size) - size);
    }
  }
  write(zeros.data(), zeros.size());
  if (gzclose(out.release()) != Z_OK) fail();
}

bool starts_archive(std::string_view bytes) {
  return bytes.starts_with(inner_folder) && bytes.size() >= block_bytes &&
         bytes.substr(magic_at).starts_with("ustar");
}

void unpack_archive(const fs::path& archive, const fs::path& folder) {
  const auto fail = [&] {
    throw InputError(archive.string() + ": the bundle is damaged or cut short");
  };
  const GzipFile in(gzopen(archive.c_str(), "rb"), gzclose);
  if (!in) fail();
  uint64_t room = most_growth * fs::file_size(archive) + copy_bytes;
  std::vector<uint8_t> buffer(copy_bytes);
  const auto read = [&](size_t size) {
    if (size > room) {
      throw InputError(fmt::format("{}: it unpacks to more than the limit of {} times its size",
                                   archive.string(), most_growth));
    }
    if (gzread(in.get(), buffer.data(), static_cast<unsigned>(size)) != static_cast<int>(size))
      fail();
    room -= size;
  };
  for (size_t number = 0;; ++number) {
    read(block_bytes);
    if (buffer[0] == 0) return;
    const char* header = reinterpret_cast<const char*>(buffer.data());
    const std::string_view name(header, strnlen(header, name_bytes));
    uint64_t size = 0;
    if (std::from_chars(header + size_at, header + size_at + 12, size, 8).ec != std::errc()) fail();
    std::unique_ptr<File> file;
    for (const std::string_view extension : {segment_extension, ring_extension}) {
      if (!name.ends_with(extension)) continue;
      file =
          std::make_unique<File>(File::create(folder / fmt::format("{:06}{}", number, extension)));
    }
    for (uint64_t at = 0; at < size; at += copy_bytes) {
      const size_t part = std::min<uint64_t>(size - at, copy_bytes);
      read(padded(part));
      if (file) file->write(at, {buffer.data(), part});
    }
  }
}

}  // namespace rankscope::trace
