#include "formats/trace/wire.h"

namespace rankscope::trace {
namespace {

// The length of the well-formed sequence that opens `text`, or 0.
size_t sequence_length(ByteSpan text) {
  const uint8_t lead = text[0];
  if (lead < 0x80) return 1;
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3fU);
  }
  constexpr uint32_t lowest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < lowest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

void repair_utf8(std::span<uint8_t> text) {
  for (size_t at = 0; at < text.size();) {
    const size_t length = sequence_length(text.subspan(at));
    if (length == 0) text[at++] = '?';
    at += length;
  }
}

}  // namespace rankscope::trace
