#include "viewer/logs/source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>
#include <system_error>

#include "formats/base/mapped_file.h"
#include "formats/base/text_file.h"
#include "formats/base/utf8.h"

namespace rankscope::logs {
namespace {

namespace fs = std::filesystem;

constexpr size_t sniffed_bytes = 8192;
constexpr size_t most_files = 100'000;
constexpr int64_t end_bytes = int64_t{1} << 20;

// Source code and manuals quote the very messages that the rules look for.
bool may_be_log(const fs::path& path) {
  static const std::set<std::string, std::less<>> others = {
      ".py",    ".pyc",   ".ipynb",   ".sh",   ".c",     ".cc",      ".cpp",    ".cu",
      ".h",     ".md",    ".rst",     ".html", ".json",  ".yaml",    ".yml",    ".toml",
      ".patch", ".diff",  ".bin",     ".idx",  ".pt",    ".pth",     ".distcp", ".safetensors",
      ".npy",   ".arrow", ".parquet", ".so",   ".model", ".tiktoken"};
  return !others.contains(path.extension().string());
}

size_t count_zeros(std::string_view bytes, size_t first) {
  size_t zeros = 0;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2)
    zeros += bytes[at + first] == 0 && bytes[at + 1 - first] != 0 ? 1 : 0;
  return zeros;
}

// NUL does not count: truncating a log that is open leaves a run of them.
bool is_control(unsigned char c) { return c > 0 && c < ' ' && c != 0x1b && (c < '\b' || c > '\r'); }

}  // namespace

std::vector<fs::path> find_logs(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file(ignored) && may_be_log(entry->path())) {
      found.push_back(entry->path());
    }
    if (found.size() > most_files)
      text::refuse(folder, "it holds over 100,000 files; name the logs");
  }
  if (error) text::refuse(folder, "cannot list it: " + error.message());
  std::ranges::sort(found);
  return found;
}

Source::Source(const fs::path& path) : file_(nullptr, gzclose) {
  const int descriptor = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) text::refuse(path, std::generic_category().message(errno));
  struct stat status{};
  if (fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode)) size_ = status.st_size;
  file_.reset(gzdopen(descriptor, "rb"));
  if (!file_) {
    close(descriptor);
    text::refuse(path, "cannot read it");
  }
  gzbuffer(file_.get(), 32 << 10);

  held_.resize(sniffed_bytes);
  held_.resize(read_raw(held_.data(), held_.size()));
  if (held_.empty() && !damage_.empty()) text::refuse(path, damage_);
  other_format_ = text::recognise_binary_format(held_);
  big_endian_ = held_.starts_with("\xfe\xff") || count_zeros(held_, 0) * 4 > held_.size();
  wide_ = big_endian_ || held_.starts_with("\xff\xfe") || count_zeros(held_, 1) * 4 > held_.size();
  if (held_.starts_with(text::utf8_byte_order_mark)) held_.erase(0, 3);
  if (held_.starts_with("\xfe\xff") || held_.starts_with("\xff\xfe")) held_.erase(0, 2);
  looks_binary_ = !wide_ && std::ranges::count_if(held_, is_control) * 20 > std::ssize(held_);
  returns_end_lines_ = held_.find('\n') == std::string::npos &&
                       held_.find('\r') != std::string::npos &&
                       held_.find("%|") == std::string::npos;
}

size_t Source::read_raw(char* into, size_t room) {
  if (ended_) return 0;
  const int got = gzread(file_.get(), into, static_cast<unsigned>(room));
  if (got == static_cast<int>(room)) return room;
  ended_ = true;
  int code = Z_OK;
  gzerror(file_.get(), &code);
  if (code != Z_OK) {
    damage_ = code == Z_ERRNO       ? std::generic_category().message(errno)
              : code == Z_BUF_ERROR ? "the gzip data is cut short"
                                    : "the gzip data is damaged";
  }
  return std::max(got, 0);
}

size_t Source::read_wide(char* into, size_t room) {
  const size_t kept = held_.size();
  held_.resize(room / 2);
  held_.resize(kept + read_raw(held_.data() + kept, held_.size() - kept));
  const auto unit = [&](size_t at) {
    const auto first = static_cast<unsigned char>(held_[at]);
    const auto second = static_cast<unsigned char>(held_[at + 1]);
    return static_cast<char32_t>(big_endian_ ? first << 8 | second : second << 8 | first);
  };
  std::string out;
  size_t at = 0;
  for (; at + (ended_ ? 2 : 4) <= held_.size(); at += 2) {
    char32_t c = unit(at);
    if (c >= 0xd800 && c < 0xdc00 && at + 4 <= held_.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      c = 0x10000 + ((c - 0xd800) << 10) + (unit(at) - 0xdc00);
    }
    text::append_utf8(c >= 0xd800 && c < 0xe000 ? 0xfffd : c, out);
  }
  held_.erase(0, at);
  return out.copy(into, room);
}

size_t Source::read(char* into, size_t room) {
  size_t got = 0;
  if (wide_) {
    got = read_wide(into, room);
  } else {
    got = held_.copy(into, room);
    held_.clear();
    got += read_raw(into + got, room - got);
  }
  if (returns_end_lines_ && std::memchr(into, '\n', got) != nullptr) returns_end_lines_ = false;
  if (returns_end_lines_) std::replace(into, into + got, '\r', '\n');
  return got;
}

bool Source::near_end() const {
  if (ended_ || size_ < 0) return ended_;
  // Compressed logs shrink about this much.
  return size_ - gzoffset(file_.get()) < (gzdirect(file_.get()) != 0 ? end_bytes : end_bytes / 64);
}

}  // namespace rankscope::logs
