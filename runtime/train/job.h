// One rank's life: agree on the input, train, and end in step with the others.
#pragma once

#include <span>
#include <string>

#include "runtime/comm/world.h"

namespace rankscope::runtime {

// Returns the exit code, unless a failure ends the whole job first.
int run_rank(const World& world, std::span<const std::string> arguments);

}  // namespace rankscope::runtime
