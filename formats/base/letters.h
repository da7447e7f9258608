#pragma once

#include <absl/strings/ascii.h>
#include <string>
#include <string_view>

namespace rankscope::text {

// "Rope-Theta " and "ropeTheta" both become "ropetheta".
inline std::string letters_of(std::string_view name) {
  std::string letters = absl::AsciiStrToLower(name);
  std::erase_if(letters, [](unsigned char c) { return c < 0x80 && !absl::ascii_isalnum(c); });
  return letters;
}

}  // namespace rankscope::text
