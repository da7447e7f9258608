#include "formats/base/text_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <system_error>

#include "formats/base/utf8.h"

namespace rankscope::text {
namespace {

using namespace std::string_view_literals;
namespace fs = std::filesystem;

// How much of a file decides its encoding, and whether it is text at all.
constexpr size_t sniffed_bytes = 8192;

struct Encoding {
  size_t unit_bytes = 1;
  bool big_endian = false;
  size_t mark_bytes = 0;

  [[nodiscard]] char32_t unit_at(std::string_view bytes, size_t at) const {
    char32_t unit = 0;
    for (size_t i = 0; i < unit_bytes; ++i) {
      const size_t next = at + (big_endian ? i : unit_bytes - 1 - i);
      unit = (unit << 8) | static_cast<unsigned char>(bytes[next]);
    }
    return unit;
  }
};

bool is_ascii_text(char32_t c) { return (c >= ' ' && c < 0x7f) || (c >= '\t' && c <= '\r'); }

// UTF-16 without a mark is known by being mostly ASCII, with no control character.
bool looks_like(const Encoding& encoding, std::string_view head) {
  size_t ascii = 0;
  for (size_t at = 0; at + 2 <= head.size(); at += 2) {
    const char32_t unit = encoding.unit_at(head, at);
    if (is_ascii_text(unit)) {
      ++ascii;
    } else if (unit < ' ') {
      return false;
    }
  }
  return ascii * 4 > head.size();
}

Encoding detect_encoding(std::string_view bytes) {
  if (bytes.starts_with(utf8_byte_order_mark)) return {1, false, 3};
  if (bytes.starts_with("\xff\xfe\0\0"sv)) return {4, false, 4};
  if (bytes.starts_with("\0\0\xfe\xff"sv)) return {4, true, 4};
  if (bytes.starts_with("\xff\xfe")) return {2, false, 2};
  if (bytes.starts_with("\xfe\xff")) return {2, true, 2};
  for (const Encoding encoding : {Encoding{2, false, 0}, Encoding{2, true, 0}}) {
    if (looks_like(encoding, bytes.substr(0, sniffed_bytes))) return encoding;
  }
  return {};
}

void refuse_binary(const fs::path& path, std::string_view bytes, const Encoding& encoding) {
  if (const auto format = recognise_binary_format(bytes); !format.empty()) {
    refuse(path, fmt::format("this is {}, not text", format));
  }
  // Real text has stray NULs and colour codes. In random bytes, one in ten is a control character.
  const size_t units =
      (std::min(bytes.size(), sniffed_bytes) - encoding.mark_bytes) / encoding.unit_bytes;
  size_t controls = 0;
  for (size_t i = 0; i < units; ++i) {
    const char32_t unit = encoding.unit_at(bytes, encoding.mark_bytes + i * encoding.unit_bytes);
    controls += unit < ' ' && unit != '\x1b' && !is_ascii_text(unit) ? 1 : 0;
  }
  if (controls > std::max<size_t>(1, units / 25)) {
    refuse(path, fmt::format("this is binary data, not text: {} of its first {} characters are "
                             "control codes",
                             controls, units));
  }
}

// Reads the character at `at` of UTF-16 or UTF-32 text, and moves past it.
char32_t take_wide(const fs::path& path, std::string_view bytes, const Encoding& encoding,
                   size_t& at) {
  const size_t start = at;
  const auto take_unit = [&] {
    if (bytes.size() - at < encoding.unit_bytes) {
      refuse(path, fmt::format("this UTF-{} text ends within a character, at byte {}",
                               8 * encoding.unit_bytes, bytes.size()));
    }
    at += encoding.unit_bytes;
    return encoding.unit_at(bytes, at - encoding.unit_bytes);
  };
  char32_t c = take_unit();
  if (encoding.unit_bytes == 2 && c >= 0xd800 && c < 0xdc00) {
    const char32_t low = take_unit();
    if (low >= 0xdc00 && low < 0xe000) c = 0x10000 + ((c - 0xd800) << 10) + (low - 0xdc00);
  }
  if (c > 0x10ffff || (c >= 0xd800 && c < 0xe000)) {
    refuse(path, fmt::format("this UTF-{} text has an invalid character at byte {}",
                             8 * encoding.unit_bytes, start));
  }
  return c;
}

void convert(const fs::path& path, std::string_view bytes, const Encoding& encoding,
             const std::function<void(std::string_view)>& emit) {
  constexpr size_t block_bytes = size_t{1} << 16;
  std::string block;
  // Line ends wait here. CR CR LF, which comes of converting a file twice, is one line end.
  size_t returns = 0;
  for (size_t at = encoding.mark_bytes; at < bytes.size();) {
    const char32_t c = encoding.unit_bytes == 1 ? static_cast<unsigned char>(bytes[at++])
                                                : take_wide(path, bytes, encoding, at);
    if (c == '\r') {
      ++returns;
      continue;
    }
    if (returns > 0 && c != '\n') block.append(returns, '\n');
    returns = 0;
    if (encoding.unit_bytes == 1) {
      block += static_cast<char>(c);
    } else {
      append_utf8(c, block);
    }
    if (block.size() >= block_bytes) {
      emit(block);
      block.clear();
    }
  }
  emit(block.append(returns, '\n'));
}

// In blocks, so that a large file never has to be in memory at once.
bool has_carriage_return(const MappedFile& file) {
  constexpr size_t block_bytes = size_t{16} << 20;
  for (size_t at = 0; at < file.bytes().size(); at += block_bytes) {
    if (at > 0) file.release_pages();
    if (file.bytes().substr(at, block_bytes).find('\r') != std::string_view::npos) return true;
  }
  return false;
}

MappedFile convert_on_disk(const fs::path& path, std::string_view bytes, const Encoding& encoding) {
  const char* variable = std::getenv("TMPDIR");
  const std::string folder = variable != nullptr && *variable != '\0' ? variable : "/tmp";
  const auto check = [&](bool ok) {
    if (ok) return;
    refuse(path, fmt::format("cannot convert it to UTF-8 with LF line ends in {}: {}; set TMPDIR",
                             folder, std::generic_category().message(errno)));
  };
  std::string name = folder + "/rankscope-text-XXXXXX";
  const int descriptor = mkstemp(name.data());
  check(descriptor >= 0);
  unlink(name.c_str());
  const std::unique_ptr<FILE, void (*)(FILE*)> file(fdopen(descriptor, "w+"),
                                                    [](FILE* stream) { fclose(stream); });
  check(file != nullptr);
  convert(path, bytes, encoding, [&](std::string_view block) {
    check(fwrite(block.data(), 1, block.size(), file.get()) == block.size());
  });
  check(fflush(file.get()) == 0);
  return {descriptor, path};
}

}  // namespace

TextFile::TextFile(const fs::path& path, size_t memory_limit) {
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  const Encoding encoding = detect_encoding(bytes);
  refuse_binary(path, bytes, encoding);
  if (encoding.unit_bytes == 1 && !has_carriage_return(file)) {
    mapped_ = file;
    skipped_ = encoding.mark_bytes;
  } else if (bytes.size() <= memory_limit) {
    convert(path, bytes, encoding, [this](std::string_view block) { converted_ += block; });
  } else {
    mapped_ = convert_on_disk(path, bytes, encoding);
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
