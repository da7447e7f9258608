// Opens the recorder, and tells it what the run is.
#pragma once

#include <string>
#include <vector>

#include "kernels/core/device.h"
#include "rankscope/rankscope.hpp"
#include "runtime/model/config.h"

namespace rankscope::runtime {

struct Plan;

// The model's sizes, as the header's configuration has them.
std::vector<RankscopeAttribute> describe_shape(const ModelConfig& config);

// Records nothing without --trace. Throws InputError.
Recorder open_recorder(const Plan& plan, const std::string& run_id, const kernels::Device& device);

}  // namespace rankscope::runtime
