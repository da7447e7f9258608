#include "formats/base/python_json.h"

#include <absl/strings/str_replace.h>
#include <algorithm>

namespace rankscope::text {
namespace {

constexpr std::string_view words[] = {"NaN", "Infinity", "-Infinity"};

std::string stand_in(std::string_view word) { return R"("\u0000)" + std::string(word) + '"'; }

}  // namespace

std::string quote_non_finite(std::string_view json) {
  std::string out;
  out.reserve(json.size());
  bool in_string = false;
  while (!json.empty()) {
    const auto* word =
        in_string ? std::end(words)
                  : std::ranges::find_if(words, [&](auto each) { return json.starts_with(each); });
    if (word != std::end(words)) {
      out += stand_in(*word);
      json.remove_prefix(word->size());
      continue;
    }
    const std::string_view unit = json.substr(0, json[0] == '\\' ? 2 : 1);
    in_string ^= unit == "\"";
    out += unit;
    json.remove_prefix(unit.size());
  }
  return out;
}

std::string unquote_non_finite(std::string json) {
  for (const std::string_view word : words) absl::StrReplaceAll({{stand_in(word), word}}, &json);
  return json;
}

}  // namespace rankscope::text
