// `rankscope check`: its arguments and its drawing.
#pragma once

#include <span>

namespace rankscope::cli {

// Runs the command on the words after `check` and returns its exit status. It parses them itself,
// `--json` and `--help` included, because any training framework's flags may be among them.
// Throws InputError.
int run_check(std::span<char*> arguments);

}  // namespace rankscope::cli
