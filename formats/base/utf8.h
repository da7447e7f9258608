#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace rankscope::text {

struct CodePoint {
  char32_t value = 0;
  size_t bytes = 0;  // 0 if the text does not start with valid UTF-8
};

// Overlong forms, surrogates and values above U+10FFFF are invalid.
CodePoint first_code_point(std::string_view text);

void append_utf8(char32_t value, std::string& out);

}  // namespace rankscope::text
