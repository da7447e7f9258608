#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace rankscope::backends {

// A package's version, ordered as Python orders them: 2.8.1.dev0 < 2.8.1 < 2.8.1+cu12
// < 2.8.1.post1.
struct Version {
  std::array<int, 3> release{};
  int stage = 0;  // -1 before the release, 1 with a local part, 2 after the release
  int post = 0;
  std::string text;  // as it was written

  std::strong_ordering operator<=>(const Version& other) const;
  bool operator==(const Version& other) const { return (*this <=> other) == 0; }

  // By the numbers alone, so that a development build counts as its release.
  [[nodiscard]] bool at_least(int major, int minor, int patch = 0) const {
    return release >= std::array{major, minor, patch};
  }
};

// Nothing unless the text starts with a number.
std::optional<Version> parse_version(std::string_view text);

}  // namespace rankscope::backends
