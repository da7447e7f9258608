// The one place that tells text from other data, and turns its bytes into UTF-8.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace rankscope::text {

// Goes by the byte order mark: UTF-8, or UTF-16 or UTF-32 in either order. Bytes without a mark
// pass through unchecked.
class Decoder {
 public:
  // Takes a file's next bytes, or none at its end. The first call must get the whole mark. The
  // result has no mark, and lasts as long as `bytes` and until the next call.
  std::string_view decode(std::string_view bytes);

  [[nodiscard]] bool converts() const { return unit_bytes_ > 1; }
  // Describes the first invalid UTF-16 or UTF-32 character. Each one has become U+FFFD.
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  template <typename Unit>
  void convert(bool at_end);

  size_t unit_bytes_ = 0;  // 0 before the first call
  bool big_endian_ = false;
  std::string pending_;  // not converted yet: between calls, the start of one character
  size_t offset_ = 0;    // of `pending_` in the file
  std::string converted_;
  std::string problem_;
};

enum class Content : uint8_t { text, binary, lacks_mark };

inline constexpr size_t classified_bytes = 8192;
inline constexpr std::string_view lacks_mark_problem =
    "it has NUL bytes between its characters, as UTF-16 and UTF-32 have, but no byte order mark; "
    "save it as UTF-8";

// By the first `classified_bytes` that a Decoder gave.
Content classify(std::string_view start);

}  // namespace rankscope::text
