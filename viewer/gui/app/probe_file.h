#pragma once

#include <filesystem>

#include "viewer/gui/app/app.h"

namespace rankscope::gui {

// Writes what the last frame showed as JSON, for tests that drive the window from outside.
// `resting`: no further frame is due until something happens.
void write_probe_file(const std::filesystem::path& file, App& app, bool resting);

}  // namespace rankscope::gui
