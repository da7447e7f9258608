#pragma once

#include <span>

#include "recorder/launch/environment.h"

namespace rankscope::launch {

// Runs the command and passes signals on to it. Returns its exit code, or 128 plus the signal that
// ended it. `command` is followed by a null pointer. Throws InputError if it cannot be started.
int run_job(std::span<char*> command, const Environment& environment);

}  // namespace rankscope::launch
