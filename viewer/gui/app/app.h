// The whole viewer inside one ImGui context. It knows no window system.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>

#include "viewer/gui/app/commands.h"
#include "viewer/gui/app/open_dialog.h"
#include "viewer/gui/app/workspace.h"
#include "viewer/gui/data/loader.h"
#include "viewer/gui/data/settings.h"

namespace rankscope::gui {

class App {
 public:
  // Needs current ImGui and ImPlot contexts. `wake` asks for a frame, from any thread. The atlas's
  // second and third fonts, if it has them, are the bold and the monospaced one.
  App(Settings settings, std::function<void()> wake);

  void open(const Request& request) { loader_.open(request); }
  // One path is opened; two are compared.
  void drop(std::span<const std::filesystem::path> paths);
  // Overrides what the next trace's root cause would choose.
  void start_on(Tab tab) { first_tab_ = tab; }
  void stop_following() { loader_.set_following(false); }

  // Before ImGui::NewFrame, with the display's scale.
  void prepare(float scale);
  // Between ImGui::NewFrame and ImGui::Render.
  void draw();

  // The last frame changed something or is part of an animation, so another should follow.
  [[nodiscard]] bool wants_frame() const { return wants_frame_; }
  // The last frame showed all there is: nothing was loading, and nothing changed.
  [[nodiscard]] bool settled() const { return settled_; }
  // Something on screen will go away by itself.
  [[nodiscard]] bool shows_notice() const { return ImGui::GetTime() < copied_until_; }
  [[nodiscard]] bool wants_to_quit() const { return quit_; }

  [[nodiscard]] std::string title() const;
  [[nodiscard]] const std::shared_ptr<const Session>& session() const { return session_; }
  [[nodiscard]] const Loader& loader() const { return loader_; }
  [[nodiscard]] State& state() { return state_; }
  [[nodiscard]] Settings& settings() { return settings_; }
  [[nodiscard]] Probe& probe() { return probe_; }

 private:
  void take_session();
  void take_report(const Session* before);
  void show_dialog(bool compare);
  void switch_side(Side side);
  void copy(const std::string& text);
  Menu file_menu();
  Menu view_menu();
  Menus make_menus();

  // In bars.cpp.
  void draw_menus(const Menus& menus);
  void draw_recent(bool in_menu);
  void draw_status(Frame& frame);
  void draw_activity();
  void draw_error();
  void draw_welcome();

  Settings settings_;
  Jobs jobs_;
  Loader loader_{jobs_};
  Theme theme_;
  float scale_ = 0;
  Probe probe_;

  std::shared_ptr<const Session> session_;
  uint64_t openings_ = 0;
  State state_;
  std::unique_ptr<Workspace> workspace_;
  std::optional<Tab> first_tab_;
  bool user_moved_ = false;  // the user has moved away from where the trace opened

  OpenDialog dialog_;
  bool dialog_compares_ = false;
  bool help_ = false;
  double copied_until_ = 0;
  bool wants_frame_ = true;
  bool settled_ = false;
  bool quit_ = false;
};

// "run", "reference vs run" or "run, ranks 0 and 1".
std::string name_of(const Request& request);

}  // namespace rankscope::gui
