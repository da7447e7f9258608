#pragma once

#include <string_view>

namespace rankscope::runtime {

// The default training data: UTF-8 paragraphs, from one line to several hundred bytes. Traces of
// runs without --data-path stay comparable only as long as it stays the same.
std::string_view sample_text();

}  // namespace rankscope::runtime
