#include "viewer/gui/app/app.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "formats/base/terminal.h"
#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

constexpr double notice_seconds = 1.5;
constexpr float zoom_step = 1.125F;
constexpr ImGuiKeyChord ctrl = ImGuiMod_Ctrl;
constexpr ImGuiKeyChord shift = ImGuiMod_Shift;

// Whether two reports blame the same thing. A growing trace rewords its findings as it goes.
bool same_cause(const analysis::Finding& a, const analysis::Finding& b) {
  return a.kind == b.kind && a.severity == b.severity && a.ranks == b.ranks &&
         a.place.step == b.place.step && a.place.site == b.place.site;
}

std::optional<size_t> find_again(const analysis::Report& before, std::optional<size_t> index,
                                 const analysis::Report& now) {
  for (size_t i = 0; index && i < now.findings.size(); ++i) {
    if (same_cause(before.findings.at(*index), now.findings[i])) return i;
  }
  return std::nullopt;
}

}  // namespace

std::string name_of(const Request& request) {
  const std::string a = request.a.filename().string();
  if (request.ranks)
    return fmt::format("{}, ranks {} and {}", a, request.ranks->first, request.ranks->second);
  return request.b.empty() ? a : fmt::format("{} vs {}", a, request.b.filename().string());
}

App::App(Settings settings, std::function<void()> wake)
    : settings_(std::move(settings)), jobs_(std::move(wake)) {
  prepare(1);
}

void App::prepare(float scale) {
  scale *= settings_.zoom;
  if (scale == scale_ && theme_.dark == settings_.dark) return;
  scale_ = scale;
  theme_ = make_theme(settings_.dark);
  const ImVector<ImFont*>& fonts = ImGui::GetIO().Fonts->Fonts;
  if (fonts.size() > 2) {
    theme_.bold = fonts[1];
    theme_.mono = fonts[2];
  }
  apply_theme(theme_, scale);
}

void App::drop(std::span<const std::filesystem::path> paths) {
  if (paths.empty()) return;
  std::error_code ignored;
  const auto is_folder = [&](const auto& path) { return is_directory(path, ignored); };
  if (paths.size() == 2 && std::ranges::all_of(paths, is_folder)) {
    open({.a = paths[0], .b = paths[1]});
  } else {
    // Several files are one run's, such as a profiler trace for each rank.
    open({.a = paths.size() == 1 ? paths[0] : paths[0].parent_path()});
  }
}

std::string App::title() const {
  return session_ ? text::printable(name_of(session_->request)) + " - Rankscope" : "Rankscope";
}

void App::take_session() {
  loader_.poll();
  if (loader_.session() == session_) return;
  const auto before = std::exchange(session_, loader_.session());
  if (std::exchange(openings_, loader_.openings()) == openings_) {
    take_report(before.get());
    return;
  }
  workspace_ = std::make_unique<Workspace>();
  state_ = {.tab = session_->compares() ? Tab::diff : Tab::plots};
  user_moved_ = false;
  take_report(nullptr);
}

// A new root cause is selected. Otherwise the user keeps their place, or else the latest step.
void App::take_report(const Session* before) {
  const analysis::Report& report = session_->report;
  if (before != nullptr) {
    state_.open_finding = find_again(before->report, state_.open_finding, report);
    state_.selection.finding = find_again(before->report, state_.selection.finding, report);
  }
  const bool first = before == nullptr || !before->examined;
  const bool failed = has_error(report.findings);
  if (failed && (before == nullptr || find_again(report, 0, before->report) != 0)) {
    state_.select_finding(report, 0);
  } else if (!failed && !user_moved_) {
    const bool placed = !report.findings.empty() && !report.findings.front().place.site.empty();
    if (first && placed) {
      state_.select_finding(report, 0);
    } else if (!state_.selection.finding) {
      Selection start;
      if (const auto& ranks = session_->request.ranks) start.rank = ranks->second;
      state_.select(start);
      if (first && !report.findings.empty()) state_.open_finding = 0;
    }
    if (first && session_->examined && state_.tab == Tab::plots && report.series.empty())
      state_.tab = Tab::profile;
  }
  if (first_tab_) state_.tab = *first_tab_;
  if (!session_->examined) return;
  first_tab_.reset();
  if (first) settings_.remember(session_->request);
}

void App::show_dialog(bool compare) {
  dialog_compares_ = compare;
  std::error_code ignored;
  dialog_.show(
      compare ? fmt::format("Compare with {}, as the reference", session_->a.name) : "Open a trace",
      session_ ? session_->request.a.parent_path() : std::filesystem::current_path(ignored));
}

// The place is the same in both runs. Ranks and microbatches are only if the layouts are.
void App::switch_side(Side side) {
  state_.side = side;
  Selection selection{.place = state_.selection.place};
  if (session_->a.layout == session_->b.layout) {
    selection.rank = state_.selection.rank;
  } else {
    selection.place.microbatch.reset();
  }
  if (!selection.place.step) selection.place.step = state_.cursor.step;
  state_.select(selection);
  state_.ranks.clear();
}

void App::copy(const std::string& text) {
  ImGui::SetClipboardText(text.c_str());
  copied_until_ = ImGui::GetTime() + notice_seconds;
}

Menu App::file_menu() {
  const bool open = session_ != nullptr;
  Menu menu{"File"};
  menu.add("Open…", "Ctrl+O", {ctrl | ImGuiKey_O}, true, [this] { show_dialog(false); });
  menu.add("Compare with…", "Ctrl+Shift+O", {ctrl | shift | ImGuiKey_O}, open,
           [this] { show_dialog(true); });
  menu.add("Reload", "F5", {ImGuiKey_F5}, open, [this] { loader_.reload(); });
  const auto toggle_following = [this] { loader_.set_following(!loader_.following()); };
  menu.add("Follow a growing trace", "", {}, true, toggle_following).checked = loader_.following();
  menu.add("Copy the pane as text", "Ctrl+C", {ctrl | ImGuiKey_C}, open,
           [this] { workspace_->ask_to_copy(); });
  menu.add("Quit", "Ctrl+Q", {ctrl | ImGuiKey_Q}, true, [this] { quit_ = true; });
  return menu;
}

Menu App::view_menu() {
  const bool open = session_ != nullptr;
  Menu menu{"View"};
  for (int i = 0; i < std::ssize(all_tabs); ++i) {
    const Tab tab = all_tabs[i].tab;
    const bool possible = open && (tab != Tab::diff || session_->compares());
    const auto turn_to = [this, tab] { state_.tab = tab; };
    menu.add(all_tabs[i].title, std::to_string(i + 1), {ImGuiKey_1 + i}, possible, turn_to)
        .checked = open && state_.tab == tab;
  }
  menu.add("Switch between runs A and B", "X", {ImGuiKey_X}, open && session_->compares_runs(),
           [this] { switch_side(state_.side == Side::a ? Side::b : Side::a); });
  const auto toggle_maximised = [this] { workspace_->toggle_maximised(); };
  menu.add("Maximise or restore the pane", "F", {ImGuiKey_F}, open, toggle_maximised).checked =
      open && workspace_->is_maximised();
  const auto toggle_theme = [this] { settings_.dark = !settings_.dark; };
  menu.add("Light theme", "T", {ImGuiKey_T}, true, toggle_theme).checked = !settings_.dark;
  const auto zoom_by = [this](float factor) {
    settings_.zoom = std::clamp(settings_.zoom * factor, least_zoom, most_zoom);
  };
  menu.add("Larger", "Ctrl++",
           {ctrl | ImGuiKey_Equal, ctrl | shift | ImGuiKey_Equal, ctrl | ImGuiKey_KeypadAdd}, true,
           [=] { zoom_by(zoom_step); });
  menu.add("Smaller", "Ctrl+-", {ctrl | ImGuiKey_Minus, ctrl | ImGuiKey_KeypadSubtract}, true,
           [=] { zoom_by(1 / zoom_step); });
  menu.add("Reset the layout", "Ctrl+0", {ctrl | ImGuiKey_0}, true, [this] {
    settings_ = {.width = settings_.width,
                 .height = settings_.height,
                 .dark = settings_.dark,
                 .recent = settings_.recent};
    if (workspace_) workspace_->restore();
  });
  return menu;
}

Menus App::make_menus() {
  Menu help{"Help"};
  help.add("Shortcuts", "F1 or ?", {ImGuiKey_F1, shift | ImGuiKey_Slash}, true,
           [this] { help_ = true; });
  return {file_menu(), view_menu(), replay_menu(state_, session_.get()), help};
}

void App::draw() {
  const uint64_t events = jobs_.events();
  const auto summary = [&] {
    return std::tuple(state_.revision, state_.cursor, state_.tab, state_.playing, state_.rerun,
                      state_.locate, state_.seek, state_.moves.size(), session_.get(),
                      settings_.dark, settings_.zoom);
  };
  const auto before = summary();
  probe_.shown.clear();
  probe_.targets.clear();
  take_session();
  const bool placing = state_.locate;
  const uint64_t revision = state_.revision;

  const Menus menus = make_menus();
  run_shortcuts(menus);
  Frame frame{session_, state_, theme_, jobs_, probe_};
  ImGui::SetNextWindowPos({0, 0});
  ImGui::SetNextWindowSize(ImGui::GetIO().DisplaySize);
  ImGui::PushStyleVar(ImGuiStyleVar_WindowRounding, 0);
  ImGui::PushStyleVar(ImGuiStyleVar_WindowBorderSize, 0);
  ImGui::PushStyleVar(ImGuiStyleVar_WindowPadding, {std::round(em(0.3F)), std::round(em(0.3F))});
  ImGui::Begin("Rankscope", nullptr,
               ImGuiWindowFlags_NoDecoration | ImGuiWindowFlags_NoMove | ImGuiWindowFlags_MenuBar |
                   ImGuiWindowFlags_NoScrollWithMouse | ImGuiWindowFlags_NoBringToFrontOnFocus);
  ImGui::PopStyleVar(3);
  draw_menus(menus);
  if (session_) {
    draw_error();
    draw_status(frame);
    if (const auto text = workspace_->draw(frame, settings_)) copy(*text);
    if (const auto other = std::exchange(state_.compare_with, {}))
      open({.a = session_->path(state_.side), .ranks = {{*state_.selection.rank, *other}}});
  } else {
    draw_welcome();
  }
  if (const auto path = dialog_.draw(jobs_, theme_, probe_))
    open(dialog_compares_ ? Request{session_->request.a, *path} : Request{*path});
  draw_help(help_, menus, help_ && workspace_ ? workspace_->shortcuts() : ShortcutGroups(), theme_,
            probe_);
  ImGui::End();

  if (!placing && state_.revision != revision) user_moved_ = true;
  wants_frame_ = frame.again || summary() != before;
  settled_ = !wants_frame_ && !frame.busy && !jobs_.busy() && jobs_.events() == events &&
             !loader_.working() && !state_.has_requests();
}

}  // namespace rankscope::gui
