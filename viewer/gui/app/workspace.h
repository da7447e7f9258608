// The panes of one open trace, and their layout.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "viewer/gui/data/settings.h"
#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

struct TabInfo {
  Tab tab;
  const char* title;
  std::unique_ptr<Pane> (*make)();
};

// In the order of `Tab`, which is that of the keys 1 to 7.
inline constexpr std::array<TabInfo, 7> all_tabs{
    {{Tab::inspector, "Inspector", make_inspector_pane},
     {Tab::diff, "Diff", make_diff_pane},
     {Tab::launches, "Launches", make_launches_pane},
     {Tab::backends, "Back ends", make_backends_pane},
     {Tab::profile, "Profile", make_profile_pane},
     {Tab::plots, "Plots", make_plots_pane},
     {Tab::rerun, "Re-run", make_rerun_pane}}};

enum class Area { findings, ranks, timeline, tabs, replay };

class Workspace {
 public:
  Workspace();

  // Fills what is left of the current window. Returns the text that it was asked to copy.
  std::optional<std::string> draw(Frame& frame, Settings& settings);

  // These two act on the pane that the mouse is over, or was over last.
  void toggle_maximised();
  void ask_to_copy() { copy_ = active_; }
  void restore() { maximised_.reset(); }
  [[nodiscard]] bool is_maximised() const { return maximised_.has_value(); }

  // Each pane's own, under its title.
  [[nodiscard]] ShortcutGroups shortcuts() const;

 private:
  Pane& pane_of(Area area, Tab tab);
  void draw_area(Frame& frame, Area area, ImVec2 at, ImVec2 size);
  void draw_tabs(Frame& frame);

  std::unique_ptr<Pane> findings_ = make_findings_pane();
  std::unique_ptr<Pane> ranks_ = make_rank_map_pane();
  std::unique_ptr<Pane> timeline_ = make_timeline_pane();
  std::unique_ptr<Pane> replay_ = make_replay_bar();
  std::array<std::unique_ptr<Pane>, all_tabs.size()> tabs_;
  Area active_ = Area::findings;
  std::optional<Area> maximised_;
  std::optional<Area> copy_;
};

}  // namespace rankscope::gui
