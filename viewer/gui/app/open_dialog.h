// Chooses a trace among the files, without a desktop's own dialog: clusters seldom have one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "viewer/gui/data/jobs.h"
#include "viewer/gui/widgets/probe.h"
#include "viewer/gui/widgets/theme.h"

namespace rankscope::gui {

class OpenDialog {
 public:
  // `purpose` is the title.
  void show(std::string purpose, const std::filesystem::path& folder);

  // Returns the path in the frame in which it is chosen.
  std::optional<std::filesystem::path> draw(Jobs& jobs, const Theme& theme, Probe& probe);

 private:
  struct Entry {
    std::string name;
    bool folder = false;
    bool trace = false;
  };
  struct Listing {
    std::filesystem::path folder;
    std::vector<Entry> entries;
  };

  static Listing list(const std::filesystem::path& folder, const Job& job);
  bool draw_entries(const Listing& listing, const Theme& theme, Probe& probe);
  void enter(const std::filesystem::path& folder);

  bool appearing_ = false;
  std::string purpose_;
  std::filesystem::path folder_;
  std::string typed_;
  uint64_t showings_ = 0;
  Lazy<Listing> listing_;
};

}  // namespace rankscope::gui
