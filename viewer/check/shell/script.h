// Works out which commands a Bash script would run, and with which words. Nothing is ever executed:
// no process is started and no file is written. The only files read are other scripts that it
// names.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "viewer/check/shell/variables.h"

namespace rankscope::check::shell {

struct Command {
  // With marks for unknown values. For one inside `srun bash -c "..."`, srun's words come first.
  Words words;
  Environment variables;  // those of Setting::watched that the script has set
  std::string place;      // "train.sh:12"
  // What decides whether it runs; empty if it always does.
  std::set<std::string> depends_on;
};

struct Setting {
  Words arguments;
  Environment environment;
  std::set<std::string> watched;
};

struct Script {
  std::vector<Command> commands;           // of other programs, in order
  Environment slurm;                       // the variables that its #SBATCH lines lead to
  std::set<std::string> taken_as_unset;    // a default or a test took these for not set
  std::set<std::string> from_environment;  // read from Setting::environment
  std::vector<std::string> unread;         // scripts that it names, and that are not here
  std::string early_exit;                  // the place of an `exit` that is always reached
  size_t commands_before_exit = 0;
};

// Throws InputError for an unreadable file, a syntax error, or a script beyond the limits.
Script read_script(const std::filesystem::path& path, const Setting& setting);

}  // namespace rankscope::check::shell
