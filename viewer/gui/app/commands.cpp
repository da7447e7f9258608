#include "viewer/gui/app/commands.h"

#include <algorithm>

#include "viewer/gui/widgets/widgets.h"

namespace rankscope::gui {
namespace {

ShortcutGroups group_by_menu(const Commands& commands) {
  ShortcutGroups groups;
  for (const Command& command : commands) {
    if (command.keys_text.empty()) continue;
    auto group = std::ranges::find(groups, command.menu, &ShortcutGroups::value_type::first);
    if (group == groups.end()) group = groups.insert(group, {command.menu, {}});
    group->second.push_back({command.keys_text, command.text});
  }
  return groups;
}

void draw_group(const std::string& title, const std::vector<Shortcut>& shortcuts,
                const Theme& theme) {
  ImGui::PushFont(theme.bold, 0);
  label(title);
  ImGui::PopFont();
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

void add_replay_commands(Commands& commands, State& state, const Session* session) {
  const auto add = [&](const char* text, const char* keys_text, ImGuiKeyChord key, bool possible,
                       std::function<void()> run) {
    commands.push_back({"Replay", text, keys_text, {key}, std::move(run), possible});
  };
  const bool open = session != nullptr;
  add("Play or pause", "Space", ImGuiKey_Space, open, [&state] { state.playing = !state.playing; });
  const auto add_move = [&](const char* text, const char* keys_text, ImGuiKeyChord key, Move move) {
    add(text, keys_text, key, open, [&state, move] { state.move(move); });
    commands.back().repeats = true;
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
  add("Start of the run", "Home", ImGuiKey_Home, open, [=] { go_to_edge(false); });
  add("End of the run", "End", ImGuiKey_End, open, [=] { go_to_edge(true); });
  for (const int by : {1, -1}) {
    add(by > 0 ? "Next rank" : "Previous rank", by > 0 ? "Down" : "Up",
        by > 0 ? ImGuiKey_DownArrow : ImGuiKey_UpArrow, open, [&state, session, by] {
          const int64_t last = std::max<int64_t>(std::ssize(session->run(state.side).ranks) - 1, 0);
          state.select_rank(std::clamp<int64_t>(state.selection.rank.value_or(-by) + by, 0, last));
        });
    commands.back().repeats = true;
  }
  const bool findings = session != nullptr && !session->report.findings.empty();
  add("Next finding", "N", ImGuiKey_N, findings,
      [&state, session] { state.select_other_finding(session->report, true); });
  add("Previous finding", "P", ImGuiKey_P, findings,
      [&state, session] { state.select_other_finding(session->report, false); });
  add("Re-run the operation", "R", ImGuiKey_R, open, [&state] { state.rerun = true; });
}

void run_shortcuts(const Commands& commands) {
  if (!keys_are_free()) return;
  for (const Command& command : commands) {
    const auto pressed = [&](ImGuiKeyChord chord) { return is_pressed(chord, command.repeats); };
    if (command.enabled && std::ranges::any_of(command.keys, pressed)) command.run();
  }
}

void draw_menu_items(const Commands& commands, std::string_view menu, Probe& probe) {
  for (const Command& command : commands) {
    if (command.menu != menu) continue;
    if (ImGui::MenuItem(command.text.c_str(), command.keys_text.c_str(), command.checked,
                        command.enabled))
      command.run();
    probe.item("menu." + command.text);
  }
}

void draw_help(bool& open, const Commands& commands, const ShortcutGroups& of_panes,
               const Theme& theme, Probe& probe) {
  const bool appearing = open && !ImGui::IsPopupOpen("help");
  if (appearing) ImGui::OpenPopup("help");
  if (!begin_dialog("help", {em(76), em(32)})) return;
  ShortcutGroups groups = group_by_menu(commands);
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
