// Runs a recorded operation again, through `rankscope-replay`.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "viewer/gui/data/jobs.h"
#include "viewer/gui/data/state.h"
#include "viewer/gui/data/table.h"

namespace rankscope::gui {

struct Rerun {
  std::string at_fault;  // "nothing", "inputs" or "kernel"
  std::string operation;
  std::string message;
  Table errors;
};

bool can_rerun(const Selection& selection);

// What follows `rankscope replay`.
std::vector<std::string> rerun_arguments(const std::filesystem::path& trace,
                                         const Selection& selection);

// Uses no shell. Throws InputError with the program's own reason if it could not judge.
Rerun rerun(const std::vector<std::string>& arguments, const Job& job);

}  // namespace rankscope::gui
