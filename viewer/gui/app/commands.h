// One list of commands, from which the menus, the shortcuts and the help overlay are all made.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "viewer/gui/widgets/pane.h"

namespace rankscope::gui {

struct Command {
  std::string menu;
  std::string text;
  std::string keys_text;
  std::vector<ImGuiKeyChord> keys;
  std::function<void()> run;
  bool enabled = true;
  bool checked = false;
  bool repeats = false;  // while its key is held
};

using Commands = std::vector<Command>;

// Moving the cursor and the selection. `session` is null if nothing is open.
void add_replay_commands(Commands& commands, State& state, const Session* session);

void run_shortcuts(const Commands& commands);

// The items of one menu. The probe knows each as "menu.TEXT".
void draw_menu_items(const Commands& commands, std::string_view menu, Probe& probe);

using ShortcutGroups = std::vector<std::pair<std::string, std::vector<Shortcut>>>;

// Draws the overlay while `open`, and clears that when it is dismissed.
void draw_help(bool& open, const Commands& commands, const ShortcutGroups& of_panes,
               const Theme& theme, Probe& probe);

}  // namespace rankscope::gui
