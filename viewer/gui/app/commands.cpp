#include "viewer/gui/app/commands.h"

#include <algorithm>

#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

ShortcutGroups shortcuts_of(const Menus& menus) {
  ShortcutGroups groups;
  for (const Menu& menu : menus) {
    std::vector<Shortcut>& shortcuts =
        groups.emplace_back(menu.name, std::vector<Shortcut>()).second;
    for (const Command& command : menu.commands) {
      if (!command.keys_text.empty()) shortcuts.push_back({command.keys_text, command.text});
    }
  }
  return groups;
}

void draw_group(const std::string& title, const std::vector<Shortcut>& shortcuts,
                const Theme& theme) {
  heading(theme, title);
  const float keys_width = em(7.5F);
  for (const Shortcut& shortcut : shortcuts) {
    const ImVec2 at = ImGui::GetCursorScreenPos();
    draw_text(at, theme.accent, shortcut.keys, keys_width);
    ImGui::Dummy({keys_width, text_size(shortcut.keys, keys_width).y});
    ImGui::SameLine();
    paragraph(shortcut.action);
  }
  ImGui::Dummy({0, em(0.4F)});
}

}  // namespace

Menu replay_menu(State& state, const Session* session) {
  Menu menu{"Replay"};
  const bool open = session != nullptr;
  menu.add("Play or pause", "Space", {ImGuiKey_Space}, open,
           [&state] { state.playing = !state.playing; });
  const auto add_move = [&](const char* text, const char* keys_text, ImGuiKeyChord key, Move move) {
    menu.add(text, keys_text, {key}, open, [&state, move] { state.move(move); }).repeats = true;
  };
  constexpr ImGuiKeyChord left = ImGuiKey_LeftArrow;
  constexpr ImGuiKeyChord right = ImGuiKey_RightArrow;
  add_move("Next operation", "Right", right, {Stride::operation, true});
  add_move("Previous operation", "Left", left, {Stride::operation, false});
  add_move("Next microbatch", "Shift+Right", ImGuiMod_Shift | right, {Stride::microbatch, true});
  add_move("Previous microbatch", "Shift+Left", ImGuiMod_Shift | left, {Stride::microbatch, false});
  add_move("Next step", "Ctrl+Right", ImGuiMod_Ctrl | right, {Stride::step, true});
  add_move("Previous step", "Ctrl+Left", ImGuiMod_Ctrl | left, {Stride::step, false});
  const auto go_to_edge = [&state, session](bool end) {
    const std::vector<int64_t>& steps = session->run(state.side).steps;
    state.go_to({steps.empty() ? -1 : end ? steps.back() : steps.front(), end ? 1.0 : 0.0});
  };
  menu.add("Start of the run", "Home", {ImGuiKey_Home}, open, [=] { go_to_edge(false); });
  menu.add("End of the run", "End", {ImGuiKey_End}, open, [=] { go_to_edge(true); });
  const auto move_rank = [&state, session](int by) {
    const int64_t last = std::max<int64_t>(std::ssize(session->run(state.side).ranks) - 1, 0);
    state.select_rank(std::clamp<int64_t>(state.selection.rank.value_or(-by) + by, 0, last));
  };
  menu.add("Next rank", "Down", {ImGuiKey_DownArrow}, open, [=] { move_rank(1); }).repeats = true;
  menu.add("Previous rank", "Up", {ImGuiKey_UpArrow}, open, [=] { move_rank(-1); }).repeats = true;
  const bool findings = session != nullptr && !session->report.findings.empty();
  menu.add("Next finding", "N", {ImGuiKey_N}, findings,
           [&state, session] { state.select_other_finding(session->report, true); });
  menu.add("Previous finding", "P", {ImGuiKey_P}, findings,
           [&state, session] { state.select_other_finding(session->report, false); });
  menu.add("Re-run the operation", "R", {ImGuiKey_R}, open, [&state] { state.rerun = true; });
  return menu;
}

void run_shortcuts(const Menus& menus) {
  if (!keys_are_free()) return;
  for (const Menu& menu : menus) {
    for (const Command& command : menu.commands) {
      const auto pressed = [&](ImGuiKeyChord chord) { return is_pressed(chord, command.repeats); };
      if (command.enabled && std::ranges::any_of(command.keys, pressed)) command.run();
    }
  }
}

void draw_help(bool& open, const Menus& menus, const ShortcutGroups& of_panes, const Theme& theme,
               Probe& probe) {
  const bool appearing = open && !ImGui::IsPopupOpen("help");
  if (appearing) ImGui::OpenPopup("help");
  if (!begin_dialog("help", {em(76), em(32)})) return;
  ShortcutGroups groups = shortcuts_of(menus);
  groups.insert(groups.end(), of_panes.begin(), of_panes.end());
  size_t lines = 0;
  for (const auto& group : groups) lines += group.second.size() + 2;
  const int columns = std::clamp(static_cast<int>(ImGui::GetContentRegionAvail().x / em(23)), 1, 3);
  std::string shown;
  ImGui::BeginChild("keys", {0, -ImGui::GetFrameHeightWithSpacing()});
  if (ImGui::BeginTable("columns", columns)) {
    size_t done = 0;
    int column = -1;
    for (const auto& [title, shortcuts] : groups) {
      // A group goes to the column in which its middle would lie.
      if (column < static_cast<int>((done + shortcuts.size() / 2) * columns / lines)) {
        ImGui::TableNextColumn();
        ++column;
      }
      draw_group(title, shortcuts, theme);
      done += shortcuts.size() + 2;
      for (const Shortcut& each : shortcuts) shown += each.keys + ": " + each.action + "\n";
    }
    ImGui::EndTable();
  }
  ImGui::EndChild();
  probe.show("help", shown);
  if (button(probe, "help.close", "Close") || ImGui::IsKeyPressed(ImGuiKey_Escape) ||
      (!appearing && ImGui::IsKeyPressed(ImGuiKey_F1, false))) {
    open = false;
    ImGui::CloseCurrentPopup();
  }
  ImGui::SameLine();
  label("Rankscope " RANKSCOPE_VERSION, theme.faint);
  ImGui::EndPopup();
}

}  // namespace rankscope::gui
