#pragma once

#include <filesystem>

#include "viewer/gui/app/app.h"

namespace rankscope::gui {

// Holds what the last frame showed as JSON, for tests that drive the window from outside.
struct ProbeFile {
  std::filesystem::path path;
  int64_t inputs = 0;  // key, button and wheel events so far

  // After every frame. `resting`: no further frame is due until something happens.
  void write(App& app, bool resting);
};

}  // namespace rankscope::gui
