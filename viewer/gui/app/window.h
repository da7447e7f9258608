// The system's window, with its OpenGL, ImGui and ImPlot contexts.
#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <vector>

#include "viewer/gui/app/app.h"

struct GLFWwindow;

namespace rankscope::gui {

// There is no display, or none with OpenGL.
class NoDisplay : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct WindowOptions {
  int width = 0;  // before scaling
  int height = 0;
  std::optional<float> scale;  // in place of the display's
  bool hidden = false;
};

class Window {
 public:
  // Throws NoDisplay.
  explicit Window(const WindowOptions& options);
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window();

  // Safe from any thread.
  static void wake();

  // The signal that cut `run` or `save_screenshot` short, or 0.
  static int stopped_by();

  // Until the window is closed. Draws only when something has happened. `after_frame` is told
  // whether the window is about to rest.
  void run(App& app, const std::function<void(bool resting)>& after_frame);

  // Waits until the app has settled, and writes what it shows. Throws InputError.
  void save_screenshot(App& app, const std::filesystem::path& file);

 private:
  [[nodiscard]] float scale() const;
  [[nodiscard]] bool has_news();
  void build_frame(App& app);

  WindowOptions options_;
  GLFWwindow* window_ = nullptr;
  bool exposed_ = false;
  std::vector<std::filesystem::path> dropped_;
};

// Adds the system's regular, bold and monospaced fonts to ImGui's atlas, in that order, each with a
// fallback for Chinese. Where the system has none, ImGui's built-in font stands in.
void load_fonts();

// Writes what the last frame showed as JSON, for tests that drive the window from outside.
// `resting`: no further frame is due until something happens.
void write_probe_file(const std::filesystem::path& file, App& app, bool resting);

}  // namespace rankscope::gui
