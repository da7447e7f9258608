// The `rankscope-view` program.
#include <fmt/format.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"
#include "viewer/gui/app/options.h"
#include "viewer/gui/app/window.h"

namespace rankscope::gui {
namespace {

constexpr int cannot_judge = 2;

// The command that gives the same answer without a window.
std::string html_command(const Request& request) {
  const auto word = [](const std::filesystem::path& path) {
    return text::shell_word(path.string());
  };
  std::string command = "explain " + (request.a.empty() ? "TRACE" : word(request.a));
  if (!request.b.empty())
    command = fmt::format("diff {} {}{}", word(request.a), word(request.b),
                          request.exact ? " --exact" : "");
  if (const auto& ranks = request.ranks)
    command = fmt::format("diff {} --ranks {},{}", word(request.a), ranks->first, ranks->second);
  return fmt::format("rankscope {} --html report.html", command);
}

void view(const Options& options) {
  for (const auto& path : {options.request.a, options.request.b}) {
    std::error_code error;
    if (!path.empty() && !exists(path, error)) {
      throw InputError(error ? fmt::format("cannot read {}: {}", path.string(), error.message())
                             : path.string() + " does not exist");
    }
  }
  // A screenshot looks the same for everyone, and leaves no mark in the recent list.
  const bool still = !options.screenshot.empty();
  const std::filesystem::path file = still ? "" : settings_file();
  Settings settings = read_settings(file);
  if (options.size) std::tie(settings.width, settings.height) = *options.size;
  settings.dark = options.dark.value_or(settings.dark);

  Window window(
      {settings.width, settings.height, still ? options.scale.value_or(1) : options.scale, still});
  App app(settings, Window::wake);
  if (still) app.stop_following();
  if (options.tab) app.start_on(*options.tab);
  if (!options.request.a.empty()) app.open(options.request);
  const char* probe_file = std::getenv("RANKSCOPE_VIEW_PROBE");
  app.probe().enabled = probe_file != nullptr;
  const auto after_frame = [&](bool resting) {
    // Saved as it changes, because a viewer over SSH often ends with its connection.
    if (resting && app.settings() != settings) write_settings(file, settings = app.settings());
    if (probe_file != nullptr) write_probe_file(probe_file, app, resting);
  };
  if (still) {
    window.save_screenshot(app, options.screenshot);
  } else {
    window.run(app, after_frame);
  }
  after_frame(true);
}

int run(int argc, char** argv) {
  std::optional<Options> options;
  std::string problem;
  try {
    options = parse_options(argc, argv);
    if (options) view(*options);
    return 0;
  } catch (const NoDisplay& error) {
    problem = options->screenshot.empty()
                  ? fmt::format("{}; for a report to open in a browser, run: {}", error.what(),
                                html_command(options->request))
                  : fmt::format("{}; run this under xvfb-run, or get a report with: {}",
                                error.what(), html_command(options->request));
  } catch (const std::exception& error) {
    problem = error.what();
  }
  std::fprintf(stderr, "rankscope view: %s\n", text::printable(problem).c_str());
  return cannot_judge;
}

}  // namespace
}  // namespace rankscope::gui

int main(int argc, char** argv) {
  const int code = rankscope::gui::run(argc, argv);
  if (const int number = rankscope::gui::Window::stopped_by()) std::raise(number);
  // An analysis that was given up may still be running, and must not see statics destroyed.
  std::fflush(nullptr);
  std::_Exit(code);
}
