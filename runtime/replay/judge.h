// Sets three results side by side: the recorded one, our kernel's, and the float64 reference's.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/core/device.h"
#include "runtime/replay/rerun.h"

namespace rankscope::replay {

// In rising order of interest: bad inputs are only the trace of an earlier fault.
enum class AtFault : uint8_t { nothing, inputs, kernel };

// Relative L2 errors against the reference, without padding; NaN for a result that is not finite.
struct OutputErrors {
  std::string name;
  double kernel = 0;
  std::optional<double> recorded;  // absent if the trace has no such output
  bool by_norm = false;            // the trace has its norm but not its values
  double allowed = 0;              // of the kernel
};

struct Judgement {
  AtFault at_fault = AtFault::nothing;
  std::string message;
  std::vector<OutputErrors> outputs;
};

// Needs what rerun() does.
Judgement judge(kernels::Device& device, const RecordedOperation& op, Carried& carried);

}  // namespace rankscope::replay
