// Shared by the tests of everything that reads users' files.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>

#include "formats/base/input_error.h"
#include "tests/support/files.h"

namespace rankscope::test {

// The message of the InputError that `action` throws, or "accepted".
template <typename Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

inline std::string utf16(std::u16string_view text, bool big_endian = false) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += bytes_of(static_cast<char16_t>(big_endian ? (unit << 8) | (unit >> 8) : unit));
  }
  return bytes;
}

inline constexpr std::string_view lfs_pointer =
    "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n";

}  // namespace rankscope::test
