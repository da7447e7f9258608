#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace rankscope::check::shell {

// A name may have a subscript, as in SIZES[2].
struct ArithmeticScope {
  std::function<std::string(const std::string& name)> read;
  std::function<void(const std::string& name, const std::string& value)> write;
};

// The value of what stands in $(( )), in decimal. It is a mark if it depends on an unknown value,
// divides by zero or is not an expression.
std::string calculate(std::string_view expression, const ArithmeticScope& scope);

}  // namespace rankscope::check::shell
