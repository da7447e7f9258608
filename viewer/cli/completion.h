// Shell completion. Each shell's script asks the program, which reads the command's own help: so
// flags are defined once, also those of the sibling programs.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::cli {

struct Completion {
  std::string word;
  std::string description;
};

// The hidden command that the scripts call.
inline constexpr std::string_view complete_command = "__complete";

// `shell` is bash, zsh or fish.
std::string_view completion_script(std::string_view shell);

// `words` follow the program's name, and the last is the one being typed. With no result, the
// scripts offer files.
std::vector<Completion> complete(const std::vector<Completion>& commands, std::span<char*> words);

}  // namespace rankscope::cli
