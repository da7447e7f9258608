// The one rule for what is a credential.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace rankscope {

// Whether a variable's or a flag's value is or holds a credential, by its name or its shape.
bool holds_secret(std::string_view name, std::string_view value);

// `text` with `***` for each credential: those with a known shape, and those that the process's
// environment, its command line or `arguments` hold.
std::string without_secrets(std::string text, std::span<const std::string> arguments = {});

}  // namespace rankscope
