// The one rule for what is a credential.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace rankscope {

// For a variable that can be left out whole at little cost, so any hint of a credential counts:
// a telling word even inside another, a token's prefix, an address, or a long opaque word.
bool may_hold_secret(std::string_view name, std::string_view value);

// `text` with `***` for each credential: those with a known shape, and those that the process's
// environment, its command line or `arguments` hold.
std::string without_secrets(std::string text, std::span<const std::string> arguments = {});

}  // namespace rankscope
