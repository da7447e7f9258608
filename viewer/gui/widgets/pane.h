// How the window calls a pane.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "viewer/gui/data/jobs.h"
#include "viewer/gui/data/session.h"
#include "viewer/gui/data/state.h"
#include "viewer/gui/widgets/probe.h"
#include "viewer/gui/widgets/theme.h"

namespace rankscope::gui {

struct Frame {
  std::shared_ptr<const Session> session;  // never null; copy it into background work
  State& state;
  const Theme& theme;
  Jobs& jobs;
  Probe& probe;
  // Frames are drawn only after input, a finished job or a change of state. Set this to get
  // another one anyway, as while animating.
  bool again = false;
  // Set this while waiting for work that is not in `jobs`, and wakes the window by itself.
  bool busy = false;

  [[nodiscard]] const OpenRun& run() const { return session->run(state.side); }
  // Run A of two. The findings are about B.
  [[nodiscard]] bool shows_reference() const {
    return state.side == Side::a && session->compares_runs();
  }
  // Null if none is selected.
  [[nodiscard]] const analysis::Finding* selected_finding() const {
    const size_t index = state.selection.finding.value_or(SIZE_MAX);
    return index < session->report.findings.size() ? &session->report.findings[index] : nullptr;
  }
  // The start of a `Lazy` key for anything read from `run()`.
  [[nodiscard]] std::string run_key() const {
    return std::to_string(session->generation) + (shows_reference() ? "a " : "b ");
  }
};

struct Shortcut {
  std::string keys;
  std::string action;
};
using ShortcutGroups = std::vector<std::pair<std::string, std::vector<Shortcut>>>;  // by title

// Made anew for each trace that is opened, and kept while that trace grows.
class Pane {
 public:
  virtual ~Pane() = default;

  // Before any pane is drawn, in every frame, even if this one is hidden.
  virtual void update(Frame& /*frame*/) {}
  // Fills the current ImGui child window, which scrolls if it has to.
  virtual void draw(Frame& frame) = 0;
  // What it shows, for the clipboard.
  [[nodiscard]] virtual std::string as_text(const Frame& frame) const = 0;
  // Its own keys and gestures, for the help overlay.
  [[nodiscard]] virtual std::vector<Shortcut> shortcuts() const { return {}; }
};

// Its `update` carries out the state's requests, and keeps `cursor` and `ranks` current.
std::unique_ptr<Pane> make_timeline_pane();
std::unique_ptr<Pane> make_inspector_pane();
// Shown only if the session compares something.
std::unique_ptr<Pane> make_diff_pane();

std::unique_ptr<Pane> make_findings_pane();
std::unique_ptr<Pane> make_rank_map_pane();
std::unique_ptr<Pane> make_replay_bar();
std::unique_ptr<Pane> make_launches_pane();
std::unique_ptr<Pane> make_backends_pane();
std::unique_ptr<Pane> make_profile_pane();
std::unique_ptr<Pane> make_plots_pane();
std::unique_ptr<Pane> make_rerun_pane();

}  // namespace rankscope::gui
