// One list of commands, from which the menus, the shortcuts and the help overlay are all made.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

struct Command {
  std::string text;
  std::string keys_text;
  std::vector<ImGuiKeyChord> keys;
  bool enabled = true;
  std::function<void()> run;
  bool checked = false;
  bool repeats = false;  // while its key is held
};

struct Menu {
  std::string name;
  std::vector<Command> commands;

  Command& add(const char* text, const std::string& keys_text, std::vector<ImGuiKeyChord> keys,
               bool enabled, std::function<void()> run) {
    return commands.emplace_back(
        Command{text, keys_text, std::move(keys), enabled, std::move(run)});
  }
};
using Menus = std::vector<Menu>;

// Moving the cursor and the selection. `session` is null if nothing is open.
Menu replay_menu(State& state, const Session* session);

void run_shortcuts(const Menus& menus);

// Draws the overlay while `open`, and clears that when it is dismissed.
void draw_help(bool& open, const Menus& menus, const ShortcutGroups& of_panes, const Theme& theme,
               Probe& probe);

}  // namespace rankscope::gui
