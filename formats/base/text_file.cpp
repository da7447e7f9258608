#include "formats/base/text_file.h"

#include <absl/strings/match.h>
#include <fmt/core.h>
#include <simdutf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "formats/base/decoder.h"
#include "formats/base/scratch_folder.h"
#include "formats/base/terminal.h"

namespace rankscope::text {
namespace {

namespace fs = std::filesystem;

void refuse_unless_text(const fs::path& path, std::string_view start) {
  const Content content = classify(start);
  if (content == Content::text) return;
  if (content == Content::lacks_mark) refuse(path, lacks_mark_problem);
  const std::string_view format = recognise_binary_format(start);
  refuse(path, fmt::format("this is {}, not text", format.empty() ? "binary data" : format));
}

// Returns whether it has a CR. Reads in blocks, so that a large file is never in memory at once.
bool validate_utf8(const fs::path& path, const MappedFile& file) {
  constexpr size_t block_bytes = size_t{16} << 20;
  const std::string_view bytes = file.bytes();
  bool has_return = false;
  for (size_t at = 0; at < bytes.size();) {
    if (at > 0) file.release_pages();
    const std::string_view block = bytes.substr(at, block_bytes);
    // A character that the block's end cuts off starts the next block.
    const size_t valid = simdutf::validate_utf8_with_errors(block.data(), block.size()).count;
    if (valid == 0) {
      refuse(path, fmt::format("line {}: invalid UTF-8 at `{}`; save the file as UTF-8",
                               line_number(bytes, at), excerpt(block, 20)));
    }
    has_return = has_return || absl::StrContains(block, '\r');
    at += valid;
  }
  return has_return;
}

// Into a file that has no name.
MappedFile convert(const fs::path& path, std::string_view bytes, bool in_memory) {
  const std::string folder = in_memory ? "memory" : temporary_folder();
  const auto check = [&](bool ok) {
    if (ok) return;
    refuse(path,
           fmt::format("cannot convert it to UTF-8 with LF line ends in {}: {}{}", folder,
                       std::generic_category().message(errno), in_memory ? "" : "; set TMPDIR"));
  };
  std::string name = folder + "/rankscope-text-XXXXXX";
  const int descriptor = in_memory ? memfd_create("text", MFD_CLOEXEC) : mkstemp(name.data());
  check(descriptor >= 0);
  if (!in_memory) unlink(name.c_str());
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fdopen(descriptor, "w+"), fclose);
  check(file != nullptr);
  Decoder decoder;
  // CRs not yet written. CR CR LF, which comes of converting a file twice, is one line end.
  size_t returns = 0;
  for (bool more = true; more;) {
    const std::string_view block = bytes.substr(0, size_t{1} << 16);
    bytes.remove_prefix(block.size());
    more = !block.empty();
    std::string lines;
    for (const char c : decoder.decode(block)) {
      if (c != '\r' && c != '\n' && returns > 0) lines.append(returns, '\n');
      if (c != '\r') lines += c;
      returns = c == '\r' ? returns + 1 : 0;
    }
    if (!decoder.problem().empty()) refuse(path, decoder.problem() + "; copy or save it again");
    if (!more) lines.append(returns, '\n');
    check(fwrite(lines.data(), 1, lines.size(), file.get()) == lines.size());
  }
  check(fflush(file.get()) == 0);
  return {descriptor, path};
}

}  // namespace

TextFile::TextFile(const fs::path& path, size_t memory_limit) : file_(path) {
  Decoder decoder;
  const std::string_view raw_start = file_.bytes().substr(0, classified_bytes);
  const std::string_view start = decoder.decode(raw_start);
  refuse_unless_text(path, start);
  if (decoder.converts() || validate_utf8(path, file_)) {
    file_ = convert(path, file_.bytes(), file_.bytes().size() <= memory_limit);
  } else {
    mark_bytes_ = raw_start.size() - start.size();
  }
}

std::string read_text(const fs::path& path, size_t most_mebibytes, std::string_view advice) {
  std::error_code error;
  if (const uintmax_t size = fs::file_size(path, error); !error && size > most_mebibytes << 20) {
    refuse(path, fmt::format("it has {} bytes, and the limit is {} MiB{}{}", size, most_mebibytes,
                             advice.empty() ? "" : "; ", advice));
  }
  return std::string(TextFile(path).text());
}

int64_t line_number(std::string_view text, size_t offset) {
  return 1 + std::ranges::count(text.substr(0, offset), '\n');
}

}  // namespace rankscope::text
