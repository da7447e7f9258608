#pragma once

#include <stdexcept>

namespace rankscope::kernels {

// A call broke a kernel's contract. The message names the operation and the offending argument.
class KernelError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The message gives the bytes asked for and the bytes in use.
class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace rankscope::kernels
