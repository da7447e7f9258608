#include "viewer/model/backends/version.h"

#include <absl/strings/strip.h>
#include <charconv>
#include <tuple>

namespace rankscope::backends {
namespace {

bool take_number(std::string_view& text, int& number) {
  if (text.starts_with('-')) return false;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc{};
}

}  // namespace

std::strong_ordering Version::operator<=>(const Version& other) const {
  return std::tie(release, stage, post) <=> std::tie(other.release, other.stage, other.post);
}

std::optional<Version> parse_version(std::string_view text) {
  Version version{.text = std::string(text)};
  if (!take_number(text, version.release[0])) return std::nullopt;
  // A fourth number, as in cuDNN's 9.1.0.70, names a build and is dropped.
  for (size_t i = 1; text.size() > 1 && text[0] == '.' && text[1] >= '0' && text[1] <= '9'; ++i) {
    text.remove_prefix(1);
    int number = 0;
    if (!take_number(text, number)) return std::nullopt;
    if (i < version.release.size()) version.release[i] = number;
  }
  if (absl::ConsumePrefix(&text, ".post")) {
    take_number(text, version.post);
    version.stage = 2;
  } else if (!text.empty()) {
    version.stage = text.starts_with('+') ? 1 : -1;
  }
  return version;
}

}  // namespace rankscope::backends
