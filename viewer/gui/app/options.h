// The command line of `rankscope view`.
#pragma once

#include <filesystem>
#include <optional>
#include <utility>

#include "viewer/gui/data/session.h"

namespace rankscope::gui {

struct Options {
  Request request;  // its first path is empty if nothing is to be opened
  std::filesystem::path screenshot;
  std::optional<std::pair<int, int>> size;
  std::optional<float> scale;
  std::optional<bool> dark;
  std::optional<Tab> tab;
};

// Empty if it has printed the help. Throws InputError.
std::optional<Options> parse_options(int argc, char** argv);

}  // namespace rankscope::gui
