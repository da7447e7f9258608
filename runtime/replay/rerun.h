// Runs a recorded operation again: with our kernel, and with the float64 reference.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/core/device.h"
#include "runtime/replay/recorded.h"

namespace rankscope::replay {

struct Rerun {
  std::string name;  // of the output
  kernels::Tensor kernel;
  Matrix reference;  // without the vocabulary's padding
  // For a result that can cancel to nothing: a norm that its error is measured against instead.
  double least_norm = 0;
  // The coarsest dtype on the way to it, if not its own.
  std::optional<kernels::DType> computed_in;
  // The norm of what an input that the trace holds only rounded can add to the recorded result.
  double uncertainty = 0;
};

// What one rank's operations leave for its later ones, by the kernels and by the reference.
struct Carried {
  struct Gradient {
    kernels::Tensor kernel;
    Matrix reference;
    uint64_t rows = 0;  // that have gone into it
    double largest_term = 0;
    kernels::DType computed_in = kernels::DType::f32;
  };
  struct Moments {
    kernels::Tensor first, second;
    Matrix exact_first, exact_second;
    int64_t updates = 0;
  };

  // By the step, and the weight's site and name.
  std::map<std::tuple<int64_t, std::string, std::string>, Gradient> gradients;
  // By the weight's site and name.
  std::map<std::pair<std::string, std::string>, Moments> moments;
};

// Why the operation cannot be run, although the trace may have its inputs.
std::optional<std::string> obstacle(const RecordedOperation& op, const Carried& carried);

// Needs the inputs, its members if it has a group, and no obstacle. Throws KernelError if the
// inputs break the operation's contract.
std::vector<Rerun> rerun(kernels::Device& device, const RecordedOperation& op, Carried& carried);

}  // namespace rankscope::replay
