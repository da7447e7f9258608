// Case and spelling, for ASCII letters and in no locale.
#pragma once

#include <string>
#include <string_view>

namespace rankscope::text {

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

// "Rope-Theta " and "ropeTheta" both become "ropetheta".
inline std::string letters_of(std::string_view name) {
  std::string letters = lower_case(name);
  std::erase_if(letters, [](unsigned char c) {
    return c < 0x80 && (c < 'a' || c > 'z') && (c < '0' || c > '9');
  });
  return letters;
}

}  // namespace rankscope::text
