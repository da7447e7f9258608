// What the viewer remembers from one start to the next.
#pragma once

#include <filesystem>
#include <vector>

#include "viewer/gui/data/session.h"

namespace rankscope::gui {

struct Settings {
  int width = 1440;  // before the display's scale
  int height = 860;
  // Each is the share of its first part.
  float left_split = 0.31F;
  float findings_split = 0.64F;
  float timeline_split = 0.42F;
  float zoom = 1;
  bool dark = true;
  std::vector<Request> recent;  // the latest first

  void remember(const Request& request);
  bool operator==(const Settings&) const = default;
};

inline constexpr float least_split = 0.12F;
inline constexpr float least_zoom = 0.6F;
inline constexpr float most_zoom = 3;

// `rankscope/viewer.json` in the user's configuration folder; empty if there is none.
std::filesystem::path settings_file();

// Whatever is missing or makes no sense takes its default.
Settings read_settings(const std::filesystem::path& file);

// A read-only home is no reason to stop anyone, so it fails silently.
void write_settings(const std::filesystem::path& file, const Settings& settings);

}  // namespace rankscope::gui
