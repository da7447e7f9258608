#include "formats/base/decoder.h"

#include <absl/strings/str_replace.h>
#include <fmt/core.h>
#include <simdutf.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "formats/base/mapped_file.h"

namespace rankscope::text {
namespace {

static_assert(std::endian::native == std::endian::little);

// Appends the valid start of `units` to `out`, and returns its length.
size_t append_valid(std::span<const char16_t> units, char*& out) {
  const size_t valid = simdutf::validate_utf16_with_errors(units.data(), units.size()).count;
  out += simdutf::convert_valid_utf16_to_utf8(units.data(), valid, out);
  return valid;
}

size_t append_valid(std::span<const char32_t> units, char*& out) {
  const size_t valid = simdutf::validate_utf32_with_errors(units.data(), units.size()).count;
  out += simdutf::convert_valid_utf32_to_utf8(units.data(), valid, out);
  return valid;
}

}  // namespace

template <typename Unit>
void Decoder::convert(bool at_end) {
  std::basic_string<Unit> units(pending_.size() / sizeof(Unit), 0);
  std::memcpy(units.data(), pending_.data(), units.size() * sizeof(Unit));
  if (big_endian_) {
    for (Unit& unit : units) std::ranges::reverse(std::as_writable_bytes(std::span(&unit, 1)));
  }
  if constexpr (sizeof(Unit) == 2) {
    if (!at_end) units.resize(simdutf::trim_partial_utf16(units.data(), units.size()));
  }
  converted_.resize(4 * units.size());
  char* out = converted_.data();
  for (size_t at = 0; at < units.size(); ++at) {
    at += append_valid(std::span<const Unit>(units).subspan(at), out);
    if (at == units.size()) break;
    append_valid(std::u32string_view(U"\ufffd"), out);
    if (problem_.empty())
      problem_ = fmt::format("this UTF-{} text has an invalid character at byte {}",
                             8 * sizeof(Unit), offset_ + at * sizeof(Unit));
  }
  converted_.resize(out - converted_.data());
  pending_.erase(0, units.size() * sizeof(Unit));
  offset_ += units.size() * sizeof(Unit);
  if (at_end && !pending_.empty() && problem_.empty())
    problem_ = fmt::format("this UTF-{} text ends within a character", 8 * sizeof(Unit));
}

std::string_view Decoder::decode(std::string_view bytes) {
  const bool at_end = bytes.empty();
  if (unit_bytes_ == 0) {
    const simdutf::encoding_type encoding = simdutf::BOM::check_bom(bytes.data(), bytes.size());
    offset_ = simdutf::BOM::bom_byte_size(encoding);
    bytes.remove_prefix(offset_);
    // A mark is one unit, except in UTF-8.
    unit_bytes_ = encoding == simdutf::UTF8 || encoding == simdutf::unspecified ? 1 : offset_;
    big_endian_ = encoding == simdutf::UTF16_BE || encoding == simdutf::UTF32_BE;
  }
  if (!converts()) return bytes;
  pending_ += bytes;
  unit_bytes_ == 2 ? convert<char16_t>(at_end) : convert<char32_t>(at_end);
  return converted_;
}

Content classify(std::string_view start) {
  if (start.empty()) return Content::text;
  // Truncating a log that is open leaves a run of NULs, which says nothing about the rest.
  const std::string rest =
      absl::StrReplaceAll(start.substr(0, classified_bytes), {{std::string(4, '\0'), ""}});
  const size_t nuls = std::ranges::count(rest, '\0');
  // Text has colour codes and backspaces. One random byte in ten is some other control code.
  const size_t controls = std::ranges::count_if(rest, [](unsigned char c) {
    return c > 0 && c < ' ' && c != '\x1b' && (c < '\b' || c > '\r');
  });
  if (nuls == rest.size() || controls > std::max<size_t>(1, (rest.size() - nuls) / 20) ||
      !recognise_binary_format(start).empty())
    return Content::binary;
  // In UTF-16, half the bytes of ASCII characters are NUL.
  return nuls > std::max<size_t>(3, rest.size() / 5) ? Content::lacks_mark : Content::text;
}

}  // namespace rankscope::text
