#pragma once

#include <string>
#include <string_view>

namespace rankscope::report {

// Any bytes as text for HTML and XML 1.0, in an element or a quoted attribute. Characters that XML
// forbids, or that would reorder the text around them, become visible escapes.
std::string escaped(std::string_view text);

}  // namespace rankscope::report
