// Drives the whole viewer without a window, and prints as JSON what that cost. Frames are built
// and not rendered: under a software renderer, drawing would drown everything else.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <implot.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "viewer/gui/app/app.h"

namespace {

using namespace rankscope;

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

class Driver {
 public:
  Driver(float width, float height) {
    ImGuiIO& io = ImGui::GetIO();
    io.DisplaySize = {width, height};
    io.IniFilename = nullptr;
    io.ConfigInputTrickleEventQueue = false;
    io.BackendFlags |=
        ImGuiBackendFlags_RendererHasTextures | ImGuiBackendFlags_RendererHasVtxOffset;
    app.probe().enabled = true;
  }

  // Returns the milliseconds of this thread's CPU time that it took.
  double frame() {
    const double start = seconds_on(CLOCK_THREAD_CPUTIME_ID);
    app.prepare(1);
    ImGui::NewFrame();
    app.draw();
    ImGui::Render();
    const double took = 1e3 * (seconds_on(CLOCK_THREAD_CPUTIME_ID) - start);
    slowest_ms = std::max(slowest_ms, took);
    std::this_thread::sleep_for(std::chrono::milliseconds(12));
    return took;
  }

  template <typename Condition>
  void run_until(const Condition& done) {
    for (frame(); !done(); frame()) {
      if (app.settled()) throw std::runtime_error("the viewer came to rest without showing it");
    }
  }

  [[nodiscard]] std::string shown(const std::string& name) {
    const auto found = app.probe().shown.find(name);
    return found == app.probe().shown.end() ? "" : found->second;
  }

  // Selected, with the cursor on it and its rank's scopes drawn.
  [[nodiscard]] bool shows_root_cause() {
    return app.state().selection.finding == 0 && !app.state().has_requests() &&
           shown("timeline.complete") == "yes";
  }

  [[nodiscard]] std::string cause() const {
    const analysis::Finding& finding = app.session()->report.findings.at(0);
    return fmt::format(R"({{"ranks": [{}], "step": {}, "site": "{}"}})",
                       fmt::join(finding.ranks, ", "), finding.place.step.value_or(-1),
                       finding.place.site);
  }

  void press(const std::string& name) {
    point_at(name, 0.5F);
    for (const bool down : {true, false, false}) {
      ImGui::GetIO().AddMouseButtonEvent(0, down);
      frame();
    }
  }

  void maximise_timeline() {
    point_at("timeline.ranks", 0.5F);
    for (const bool down : {true, false, false}) {
      ImGui::GetIO().AddKeyEvent(ImGuiKey_F, down);
      frame();
    }
  }

  void point_at(const std::string& name, float share) {
    const ImVec4 area = app.probe().targets.at(name);
    ImGui::GetIO().AddMousePosEvent(area.x + share * (area.z - area.x), (area.y + area.w) / 2);
    frame();
  }

  // From the whole run down to microseconds. Every timed frame shows a new stretch of time, so that
  // no picture can be used again.
  std::string time_frames() {
    press("timeline.run");
    point_at("timeline.ranks", 0.6F);
    std::vector<std::string> levels;
    for (int level = 0; level < 20; ++level) {
      run_until([&] { return shown("timeline.complete") == "yes"; });
      const std::string view = shown("timeline.view");
      app.probe().enabled = false;
      std::vector<double> times;
      for (int i = 0; i < 16; ++i) {
        ImGui::GetIO().AddMouseWheelEvent(0, 0.2F);
        times.push_back(frame());
      }
      app.probe().enabled = true;
      frame();
      std::ranges::sort(times);
      const double seconds = 1e-9 * (std::stod(view.substr(view.find(' '))) - std::stod(view));
      levels.push_back(
          fmt::format(R"({{"seconds": {:.3g}, "median_ms": {:.3f}, "worst_ms": {:.3f}}})", seconds,
                      times[times.size() / 2], times.back()));
    }
    return fmt::format("[{}]", fmt::join(levels, ", "));
  }

  gui::App app{gui::Settings{}, [] {}};
  double slowest_ms = 0;
};

void measure(const char* trace, float width, float height, std::string_view extent) {
  Driver driver(width, height);
  const double start = seconds_on(CLOCK_MONOTONIC);
  const double cpu_start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  const auto milestone = [&](const char* name) {
    fmt::print(R"("{0}_seconds": {1:.3f}, "{0}_cpu_seconds": {2:.3f}, )", name,
               seconds_on(CLOCK_MONOTONIC) - start,
               seconds_on(CLOCK_PROCESS_CPUTIME_ID) - cpu_start);
    std::fflush(stdout);
  };
  fmt::print("{{");
  driver.app.open({.a = trace});
  driver.run_until([&] { return driver.app.state().selection.finding == 0; });
  milestone("named");
  driver.run_until([&] { return driver.shows_root_cause(); });
  milestone("shown");
  fmt::print(R"("first_cause": {}, )", driver.cause());
  if (extent != "opening") {
    if (extent == "unexamined") driver.press("status.cancel");
    driver.run_until([&] { return driver.shown("timeline.note").empty(); });
    milestone("read");
    if (extent != "unexamined") {
      driver.run_until([&] { return driver.app.session()->examined; });
      milestone("confirmed");
    }
    fmt::print(R"("last_cause": {}, "loading_worst_ms": {:.3f}, )", driver.cause(),
               driver.slowest_ms);
    fmt::print(R"("frames": {{"all panes": {}, )", driver.time_frames());
    driver.maximise_timeline();
    fmt::print(R"("maximised": {}, )", driver.time_frames());
    driver.press("timeline.nest_all");
    fmt::print(R"("nested": {}}}, )", driver.time_frames());
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print("\"peak_bytes\": {}}}\n", usage.ru_maxrss * 1024);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4 && argc != 5)
    throw std::runtime_error("usage: time_viewer TRACE WIDTH HEIGHT [opening|unexamined]");
  ImGui::CreateContext();
  ImPlot::CreateContext();
  measure(argv[1], std::stof(argv[2]), std::stof(argv[3]), argc == 5 ? argv[4] : "");
  // An examination that was given up may still be running, and must not see statics destroyed.
  std::fflush(nullptr);
  std::_Exit(0);
} catch (const std::exception& error) {
  std::fprintf(stderr, "time_viewer: %s\n", error.what());
  return 2;
}
