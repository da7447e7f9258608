#include "formats/base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) static_cast<void>(size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size) static_cast<void>(size)
#endif

namespace rankscope::text {
namespace {

using namespace std::string_view_literals;

std::string last_error() { return std::generic_category().message(errno); }

MappedFile open_and_map(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) {
    const std::string reason = last_error();
    std::error_code error;
    const auto target = std::filesystem::read_symlink(path, error);
    refuse(path, error ? reason : reason + " (it is a link to " + target.string() + ")");
  }
  const std::unique_ptr<const int, void (*)(const int*)> closer(
      &descriptor, [](const int* open_file) { close(*open_file); });
  return {descriptor, path};
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : MappedFile(open_and_map(path)) {
  constexpr size_t largest_pointer = 1024;
  if (size_ > largest_pointer) return;
  if (bytes().starts_with("version https://git-lfs.")) {
    refuse(path, "this is a Git LFS pointer, not the content; run `git lfs pull`");
  }
  if (bytes().starts_with("/annex/objects/")) {
    refuse(path, "this is a git-annex pointer, not the content; run `git annex get`");
  }
}

MappedFile::MappedFile(int descriptor, const std::filesystem::path& name) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) refuse(name, last_error());
  if (S_ISDIR(status.st_mode)) refuse(name, "this is a folder, not a file");
  if (!S_ISREG(status.st_mode)) {
    refuse(name, "this is a pipe or a device; save its content to a file first");
  }
  size_ = static_cast<size_t>(status.st_size);
  if (size_ == 0) return;
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) {
    const std::string reason = last_error();
    refuse(name, "cannot map its " + std::to_string(size_) + " bytes: " + reason);
  }
  // AddressSanitizer cannot know that the rest of the last page is no part of the file.
  const size_t slack = (0 - size_) % static_cast<size_t>(getpagesize());
  data_.reset(static_cast<char*>(address), [=, size = size_](char* data) {
    ASAN_UNPOISON_MEMORY_REGION(data + size, slack);
    munmap(data, size);
  });
  ASAN_POISON_MEMORY_REGION(data_.get() + size_, slack);
}

void MappedFile::release_pages() const {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): madvise does not write.
  if (size_ > 0) madvise(const_cast<char*>(data_.get()), size_, MADV_DONTNEED);
}

void refuse(const std::filesystem::path& name, std::string_view problem) {
  throw InputError(printable(name.string() + ": " + std::string(problem)));
}

std::string_view recognise_binary_format(std::string_view bytes) {
  constexpr std::pair<std::string_view, std::string_view> signatures[] = {
      {"\x1f\x8b", "gzip data"},
      {"\x28\xb5\x2f\xfd", "zstd data"},
      {"\xfd\x37zXZ", "xz data"},
      {"BZh91AY&SY", "bzip2 data"},
      {"PK\x03\x04", "a zip archive (as .pt, .npz, .docx and .xlsx files are)"},
      {"PAR1\x15", "a Parquet file"},
      {"ARROW1\0"sv, "an Arrow file"},
      {"\xff\xff\xff\xff", "an Arrow stream"},
      {"\x93NUMPY", "a NumPy array"},
      {"\x80\x02", "a Python pickle"},
      {"\x80\x03", "a Python pickle"},
      {"\x80\x04", "a Python pickle"},
      {"\x80\x05", "a Python pickle"},
      {"\x89HDF", "an HDF5 file"},
      {"GGUF\x03", "a GGUF model"},
      {"%PDF-", "a PDF document"},
      {"MMIDIDX\0"sv, "a Megatron index"},
  };
  for (const auto& [signature, name] : signatures) {
    if (bytes.starts_with(signature)) return name;
  }
  return {};
}

}  // namespace rankscope::text
