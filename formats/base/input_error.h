#pragma once

#include <stdexcept>

namespace rankscope {

// The user's files or flags cannot be used. Programs print the message once and exit with code 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace rankscope
