#include "viewer/gui/app/options.h"

#include <absl/strings/match.h>
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "formats/base/input_error.h"

namespace rankscope::gui {
namespace {

std::pair<int, int> parse_size(const std::string& text) {
  std::pair<int, int> size;
  const char* end = text.data() + text.size();
  const char* at = std::from_chars(text.data(), end, size.first).ptr;
  if (at == end || *at != 'x' || std::from_chars(at + 1, end, size.second).ptr != end ||
      size.first < 640 || size.second < 400 || std::max(size.first, size.second) > 8192)
    throw InputError(fmt::format("--size is {}, but must be from 640x400 to 8192x8192", text));
  return size;
}

// Before the loading, which may be long.
void check_screenshot(const std::filesystem::path& file) {
  const auto refuse = [&](std::string_view reason) {
    throw InputError(fmt::format("cannot write {}: {}", file.string(), reason));
  };
  std::error_code ignored;
  if (!absl::EqualsIgnoreCase(file.extension().string(), ".png"))
    refuse("a screenshot's name must end in .png");
  if (is_directory(file, ignored)) refuse("it is a folder");
  if (!is_directory(absolute(file).parent_path(), ignored)) refuse("its folder does not exist");
}

}  // namespace

std::optional<Options> parse_options(int argc, char** argv) {
  CLI::App app("Opens one run, or a diff of two, in the desktop viewer.", "rankscope view");
  app.footer(
      "Examples:\n"
      "  rankscope view run\n"
      "  rankscope view reference run\n"
      "  rankscope view run --ranks 0,1\n\n"
      "F1 in the window lists its shortcuts.");
  app.set_version_flag("--version", "rankscope-view " RANKSCOPE_VERSION);
  std::vector<std::string> tabs;
  for (int tab = 0; tab <= static_cast<int>(Tab::rerun); ++tab)
    tabs.emplace_back(name_of(static_cast<Tab>(tab)));
  Options options;
  std::filesystem::path& a = options.request.a;
  std::filesystem::path& b = options.request.b;
  std::vector<int64_t> ranks;
  std::string size;
  std::string theme;
  std::string tab;
  CLI::Option* first =
      app.add_option("A", a, "A trace, profiler traces or Flight Recorder dumps; the reference");
  CLI::Option* second = app.add_option("B", b, "A second trace, to compare with the first");
  app.add_option("--ranks", ranks, "Compare two ranks of A")
      ->type_name("I,J")
      ->delimiter(',')
      ->expected(2)
      ->needs(first)
      ->excludes(second);
  app.add_flag("--exact", options.request.exact, "Count any differing bit as a divergence")
      ->needs(second);
  app.add_option("--screenshot", options.screenshot, "Draw the loaded view into a file, and exit")
      ->type_name("FILE.png");
  app.add_option("--tab", tab, "Open on this tab")->check(CLI::IsMember(tabs));
  app.add_option("--theme", theme, "The colours")->check(CLI::IsMember({"dark", "light"}));
  app.add_option("--size", size, "The window's size before scaling")->type_name("WxH");
  app.add_option("--scale", options.scale, "Pixels a point, in place of the display's own");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() != 0) throw InputError(error.what());
    app.exit(error);
    return std::nullopt;
  }
  if ((first->count() > 0 && a.empty()) || (second->count() > 0 && b.empty()))
    throw InputError("a trace's name is empty");
  if (options.scale && !(*options.scale >= 0.5F && *options.scale <= 4))
    throw InputError("--scale must be from 0.5 to 4");
  if (app.count("--screenshot") > 0) check_screenshot(options.screenshot);
  if (tab == name_of(Tab::diff) && b.empty() && ranks.empty())
    throw InputError("--tab diff needs two traces, or --ranks I,J");
  if (!ranks.empty()) options.request.ranks = {ranks[0], ranks[1]};
  if (app.count("--size") > 0) options.size = parse_size(size);
  if (!theme.empty()) options.dark = theme == "dark";
  if (!tab.empty()) options.tab = static_cast<Tab>(std::ranges::find(tabs, tab) - tabs.begin());
  return options;
}

}  // namespace rankscope::gui
