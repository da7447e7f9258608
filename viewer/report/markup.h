#pragma once

#include <absl/strings/str_replace.h>

#include <string>
#include <string_view>

#include "formats/base/terminal.h"

namespace rankscope::report {

// Any bytes as text for HTML and XML 1.0, in an element or a quoted attribute. Characters that XML
// forbids, or that would reorder the text around them, become visible escapes.
inline std::string escaped(std::string_view text) {
  return absl::StrReplaceAll(text::printable(text), {{"&", "&amp;"},
                                                     {"<", "&lt;"},
                                                     {">", "&gt;"},
                                                     {"\"", "&quot;"},
                                                     {"'", "&#39;"},
                                                     {"\xef\xbf\xbe", "\\ufffe"},
                                                     {"\xef\xbf\xbf", "\\uffff"}});
}

}  // namespace rankscope::report
