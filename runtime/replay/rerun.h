// Runs a recorded operation again: with our kernel, and with the float64 reference.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "runtime/replay/recorded.h"

namespace rankscope::replay {

struct Rerun {
  std::string name;  // of the output
  kernels::Tensor kernel;
  Matrix reference;  // without the vocabulary's padding
  // For a result that can cancel to nothing: a norm that its error is measured against instead.
  double least_norm = 0;
};

// Why the operation cannot be run alone, if it cannot.
std::optional<std::string> obstacle(const RecordedOperation& op);

// Needs the inputs, and no obstacle. Throws KernelError if they break the operation's contract.
std::vector<Rerun> rerun(kernels::Device& device, const RecordedOperation& op);

}  // namespace rankscope::replay
