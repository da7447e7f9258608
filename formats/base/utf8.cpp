#include "formats/base/utf8.h"

#include <bit>

namespace rankscope::text {

CodePoint first_code_point(std::string_view text) {
  if (text.empty()) return {};
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, 1};
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes < 2 || bytes > 4 || bytes > text.size()) return {};
  char32_t value = lead & (0x7fU >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0) != 0x80) return {};
    value = (value << 6) | (next & 0x3fU);
  }
  constexpr char32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
  if (value < smallest[bytes] || value > 0x10ffff || (value >= 0xd800 && value < 0xe000)) return {};
  return {value, bytes};
}

void append_utf8(char32_t value, std::string& out) {
  const int trailing = (value >= 0x80) + (value >= 0x800) + (value >= 0x10000);
  constexpr char32_t lead[] = {0, 0xc0, 0xe0, 0xf0};
  out += static_cast<char>(lead[trailing] | (value >> (6 * trailing)));
  for (int i = trailing - 1; i >= 0; --i) {
    out += static_cast<char>(0x80 | ((value >> (6 * i)) & 0x3f));
  }
}

}  // namespace rankscope::text
