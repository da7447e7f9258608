// The Protobuf wire format without libprotobuf, which librankscope must not bring into a process.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace rankscope::trace {

static_assert(std::endian::native == std::endian::little, "traces are written in host byte order");

using ByteSpan = std::span<const uint8_t>;
using Bytes = std::vector<uint8_t>;

enum class WireType : uint8_t { varint = 0, fixed64 = 1, delimited = 2, fixed32 = 5 };

// Longer strings are cut.
inline constexpr size_t max_text_bytes = size_t{64} << 10;

constexpr uint64_t zigzag(int64_t value) {
  return (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
}

constexpr int64_t unzigzag(uint64_t value) {
  return static_cast<int64_t>((value >> 1) ^ (0 - (value & 1)));
}

// Replaces each byte that is not part of valid UTF-8 with '?'. libprotobuf refuses a whole message
// for one such byte.
void repair_utf8(std::span<uint8_t> text);

// Copies the text, and returns whether it is ASCII. Names are short, so moving words in line beats
// a call to memcpy and a second pass.
inline bool copy_text(void* target, std::string_view source) {
  uint64_t seen = 0;
  const auto copy = [&](auto word, size_t offset) {
    std::memcpy(&word, source.data() + offset, sizeof word);
    std::memcpy(static_cast<uint8_t*>(target) + offset, &word, sizeof word);
    seen |= word;
  };
  const size_t size = source.size();
  if (size >= 8) {
    for (size_t offset = 0; offset + 8 < size; offset += 8) copy(uint64_t{}, offset);
    copy(uint64_t{}, size - 8);
  } else if (size >= 4) {
    copy(uint32_t{}, 0);
    copy(uint32_t{}, size - 4);
  } else {
    for (size_t offset = 0; offset < size; ++offset) copy(uint8_t{}, offset);
  }
  return (seen & 0x8080808080808080) == 0;
}

// Writes fields into a fixed buffer. Once that is full it only counts, so that the caller learns
// how much room to find. Allocates nothing, and is safe in a signal handler.
class Encoder {
 public:
  explicit Encoder(std::span<uint8_t> buffer)
      : begin_(buffer.data()), at_(begin_), end_(begin_ + buffer.size()) {}

  [[nodiscard]] bool overflowed() const { return missing_ != 0; }
  // What was written, or would have been.
  [[nodiscard]] size_t size() const { return static_cast<size_t>(at_ - begin_) + missing_; }

  // These leave out a zero or an empty string, which is what a reader assumes.
  void number(uint32_t field, uint64_t value) {
    if (value != 0) explicit_number(field, value);
  }
  void signed_number(uint32_t field, int64_t value) { number(field, zigzag(value)); }
  void enumerator(uint32_t field, int32_t value) { number(field, static_cast<uint32_t>(value)); }
  void text(uint32_t field, std::string_view value) {
    if (!value.empty()) explicit_text(field, value);
  }
  void text(uint32_t field, const char* value) { text(field, view(value)); }

  // These are for repeated fields and members of a oneof, where presence counts.
  void explicit_number(uint32_t field, uint64_t value) {
    tag(field, WireType::varint);
    varint(value);
  }
  void explicit_text(uint32_t field, std::string_view value) {
    value = value.substr(0, max_text_bytes);
    uint8_t* target = delimited(field, value.size());
    if (target != nullptr && !copy_text(target, value)) [[unlikely]] {
      repair_utf8({target, value.size()});
    }
  }

  void fixed64(uint32_t field, uint64_t value) {
    tag(field, WireType::fixed64);
    if (uint8_t* target = take(sizeof value)) std::memcpy(target, &value, sizeof value);
  }
  void real(uint32_t field, double value) { fixed64(field, std::bit_cast<uint64_t>(value)); }

  // Returns where the caller must write `size` bytes, or nullptr if there is no room.
  uint8_t* delimited(uint32_t field, size_t size) {
    tag(field, WireType::delimited);
    varint(size);
    return take(size);
  }

  // A message or a packed array, whose content `body` writes. The length is padded to four bytes,
  // so that it can be filled in afterwards without moving the content.
  template <typename Body>
  void nested(uint32_t field, const Body& body) {
    tag(field, WireType::delimited);
    uint8_t* slot = take(4);
    body();
    if (overflowed()) return;
    const auto length = static_cast<uint32_t>(at_ - slot - 4);
    const uint32_t padded = (length & 0x7f) | (length << 1 & 0x7f00) | (length << 2 & 0x7f0000) |
                            (length << 3 & 0x7f000000) | 0x808080;
    std::memcpy(slot, &padded, sizeof padded);
  }

  // An element of a packed array.
  void varint(uint64_t value) {
    if (end_ - at_ < 10 && !has_room((std::bit_width(value | 1) + 6) / 7)) [[unlikely]] {
      return;
    }
    uint8_t* at = at_;
    for (; value >= 0x80; value >>= 7) *at++ = static_cast<uint8_t>(value | 0x80);
    *at++ = static_cast<uint8_t>(value);
    at_ = at;
  }

  static std::string_view view(const char* text) {
    return text == nullptr ? std::string_view() : std::string_view(text);
  }

 private:
  void tag(uint32_t field, WireType type) { varint(field << 3 | static_cast<uint32_t>(type)); }

  bool has_room(size_t size) {
    if (static_cast<size_t>(end_ - at_) >= size) [[likely]] {
      return true;
    }
    missing_ += size;
    end_ = at_;
    return false;
  }

  uint8_t* take(size_t size) {
    if (!has_room(size)) return nullptr;
    at_ += size;
    return at_ - size;
  }

  uint8_t* begin_;
  uint8_t* at_;
  uint8_t* end_;
  size_t missing_ = 0;
};

// Calls `body(Encoder&)` twice: to measure, and to write.
template <typename Body>
Bytes encode_to_bytes(const Body& body) {
  Encoder counter({});
  body(counter);
  Bytes bytes(counter.size());
  Encoder encoder(bytes);
  body(encoder);
  return bytes;
}

struct WireField {
  uint32_t number = 0;
  uint64_t value = 0;  // of a varint or a fixed-size field
  ByteSpan bytes;      // of a delimited field
};

// Walks the top-level fields of a message. In line, because the drain and the analyses walk every
// record.
class Decoder {
 public:
  explicit Decoder(ByteSpan message) : at_(message.data()), end_(at_ + message.size()) {}

  // Empty at the end, and at malformed bytes.
  std::optional<WireField> next() {
    WireField field;
    if (at_ == end_) return std::nullopt;
    if (read(field)) [[likely]] {
      return field;
    }
    failed_ = true;
    at_ = end_;
    return std::nullopt;
  }
  [[nodiscard]] bool failed() const { return failed_; }

 private:
  bool read(WireField& field) {
    uint64_t tag = 0;
    if (!varint(tag)) return false;
    field.number = static_cast<uint32_t>(tag >> 3);
    const auto type = static_cast<WireType>(tag & 7);
    if (type == WireType::varint) return varint(field.value);
    if (type == WireType::delimited) return delimited(field.bytes);
    if (type == WireType::fixed64) return fixed<uint64_t>(field.value);
    return type == WireType::fixed32 && fixed<uint32_t>(field.value);
  }

  bool varint(uint64_t& value) {
    if (at_ != end_ && *at_ < 0x80) [[likely]] {
      value = *at_++;
      return true;
    }
    value = 0;
    for (unsigned shift = 0; at_ != end_ && shift < 64; shift += 7) {
      value |= uint64_t{*at_ & 0x7fU} << shift;
      if (*at_++ < 0x80) return true;
    }
    return false;
  }

  bool delimited(ByteSpan& bytes) {
    uint64_t size = 0;
    if (!varint(size) || size > left()) return false;
    bytes = {at_, size};
    at_ += size;
    return true;
  }

  template <typename Word>
  bool fixed(uint64_t& value) {
    if (left() < sizeof(Word)) return false;
    Word word = 0;
    std::memcpy(&word, at_, sizeof word);
    value = word;
    at_ += sizeof word;
    return true;
  }

  [[nodiscard]] size_t left() const { return static_cast<size_t>(end_ - at_); }

  const uint8_t* at_;
  const uint8_t* end_;
  bool failed_ = false;
};

}  // namespace rankscope::trace
