#include "formats/base/terminal.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <fmt/core.h>
#include <simdutf.h>
#include <bit>

#include <algorithm>
#include <cstdint>

namespace rankscope::text {
namespace {

struct CodePoint {
  char32_t value = 0;
  size_t bytes = 0;  // 0 if the text does not start with valid UTF-8
};

CodePoint first_code_point(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  text = text.substr(0, std::countl_one(lead));
  char32_t values[8]{};
  if (simdutf::convert_utf8_to_utf32(text.data(), text.size(), values) != 1) return {};
  return {values[0], text.size()};
}

// Joiners (U+200C, U+200D) stay: Persian, Indic scripts and emoji need them.
bool moves_or_reorders(char32_t c) {
  return (c >= 0x80 && c <= 0x9f) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const auto [c, bytes] = first_code_point(text);
    if (c == '\n') {
      out += "\\n";
    } else if (c == '\r') {
      out += "\\r";
    } else if (c == '\t') {
      out += "\\t";
    } else if (bytes == 0 || c < 0x20 || c == 0x7f) {
      out += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    } else if (moves_or_reorders(c)) {
      out += fmt::format("\\u{:04x}", static_cast<uint32_t>(c));
    } else {
      out += text.substr(0, bytes);
    }
    text.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return out;
}

std::string excerpt(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return printable(text);
  size_t end = 0;
  while (true) {
    const size_t next = end + std::max<size_t>(first_code_point(text.substr(end)).bytes, 1);
    if (next > max_bytes) return printable(text.substr(0, end)) + "...";
    end = next;
  }
}

std::string shell_word(std::string_view text) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_-./,:=@+", c);
  };
  if (!text.empty() && std::ranges::all_of(text, plain)) return std::string(text);
  return "'" + absl::StrReplaceAll(text, {{"'", R"('\'')"}}) + "'";
}

}  // namespace rankscope::text
