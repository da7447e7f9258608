#include "viewer/report/markup.h"

#include <algorithm>
#include <utility>

#include "formats/base/terminal.h"

namespace rankscope::report {

std::string escaped(std::string_view text) {
  using Replacement = std::pair<std::string_view, std::string_view>;
  static constexpr Replacement replacements[] = {{"&", "&amp;"},
                                                 {"<", "&lt;"},
                                                 {">", "&gt;"},
                                                 {"\"", "&quot;"},
                                                 {"'", "&#39;"},
                                                 {"\xef\xbf\xbe", "\\ufffe"},
                                                 {"\xef\xbf\xbf", "\\uffff"}};
  const std::string safe = text::printable(text);
  std::string out;
  for (std::string_view rest = safe; !rest.empty();) {
    const auto* match = std::ranges::find_if(
        replacements, [&](const Replacement& one) { return rest.starts_with(one.first); });
    const bool plain = match == std::end(replacements);
    out += plain ? rest.substr(0, 1) : match->second;
    rest.remove_prefix(plain ? 1 : match->first.size());
  }
  return out;
}

}  // namespace rankscope::report
