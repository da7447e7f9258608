#include "viewer/cli/completion.h"

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <re2/re2.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

namespace rankscope::cli {
namespace {

constexpr std::string_view bash_script = R"sh(_rankscope() {
  local word words=()
  # Bash cuts --flag=value into three words.
  for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
    if [[ $word != = ]]; then words+=("$word"); fi
  done
  if [[ $word == = ]]; then words+=(""); fi
  COMPREPLY=()
  while IFS=$'\t' read -r word _; do
    COMPREPLY+=("$word")
  done < <("${1/#\~/$HOME}" __complete "${words[@]}" 2>/dev/null)
}
complete -o default -F _rankscope rankscope
)sh";

constexpr std::string_view zsh_script = R"sh(#compdef rankscope
_rankscope() {
  local -a found
  found=(${(f)"$(${~words[1]} __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (($#found)); then
    found=("${(@)${(@)found%$'\t'}/$'\t'/:}")
    _describe rankscope found
  else
    compset -P '--*='
    _files
  fi
}
# From a folder in $fpath, this file is itself the first call.
if [[ $funcstack[1] == _rankscope ]]; then _rankscope; else compdef _rankscope rankscope; fi
)sh";

constexpr std::string_view fish_script = R"sh(function __rankscope_complete
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    $words[1] __complete $words[2..] "$typed" 2>/dev/null | string match -r '.+'
    or __fish_complete_path "$typed"
end
complete -c rankscope -f -a '(__rankscope_complete)'
)sh";

using Words = std::vector<std::string>;

// A flag with all its spellings, or a positional argument, which has none.
struct Argument {
  Words names;
  Words choices;
  bool takes_value = false;
  std::string description;
};

std::string help_of(const std::string& command) {
  const std::string line = fmt::format("/proc/{}/exe {} --help 2>/dev/null", getpid(), command);
  // NOLINTNEXTLINE(bugprone-command-processor): `command` is our own name, never the user's text.
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(line.c_str(), "r"), pclose);
  std::string text;
  for (int c = 0; pipe && (c = std::fgetc(pipe.get())) != EOF;) text += static_cast<char>(c);
  return text;
}

Words split(const std::string& text) {
  return absl::StrSplit(text, absl::ByAnyChar(" ,|"), absl::SkipEmpty());
}

// From `LEVEL:{events,full}` or `p2p|a2a`. Capitals, as in `NAME|PATH`, stand for any value.
Words choices_in(const std::string& type) {
  static const RE2 braces(R"(\{(.*)\})");
  static const RE2 bars(R"([a-z][a-z0-9|-]*)");
  std::string list;
  if (RE2::PartialMatch(type, braces, &list)) return split(list);
  return RE2::FullMatch(type, bars) ? split(type) : Words{};
}

// A row of a help text is indented by at most 20 columns, and the rest of its description by more.
std::vector<Argument> arguments_in(const std::string& help) {
  static const RE2 row(
      R"( {2,20}(-[\w-]+(?:, *-[\w-]+)*|[A-Z]+\b))"  // names
      R"((?: ([a-z]\S*|[A-Z]+\b\S*|[A-Z]+x\S*))?)"   // the value's type, never a capitalised word
      R"((?:.*?  +(.*)| ([A-Z][a-z]+ .*)|.*))");     // the description, which may follow closely
  static const RE2 more(R"( {21,}(.*))");
  std::vector<Argument> arguments;
  std::string names;
  std::string type;
  std::string text;
  std::string close;
  for (const std::string& line : Words(absl::StrSplit(help, '\n'))) {
    if (RE2::FullMatch(line, row, &names, &type, &text, &close)) {
      arguments.push_back({names.starts_with('-') ? split(names) : Words{}, choices_in(type),
                           !type.empty(), text + close});
    } else if (!arguments.empty() && RE2::FullMatch(line, more, &text)) {
      std::string& description = arguments.back().description;
      description += (description.empty() || description.ends_with(' ') ? "" : " ") + text;
    }
  }
  return arguments;
}

std::vector<Completion> candidates(const std::vector<Argument>& arguments, std::string previous,
                                   const std::string& typed) {
  std::string prefix;
  if (const size_t sign = typed.find('='); typed.starts_with("--") && sign != std::string::npos) {
    previous = typed.substr(0, sign);
    prefix = previous + '=';
  }
  std::vector<Completion> found;
  const auto offer_choices = [&](const Argument& argument) {
    for (const std::string& choice : argument.choices) found.push_back({prefix + choice, ""});
  };
  for (const Argument& argument : arguments) {
    if (argument.takes_value && std::ranges::count(argument.names, previous) > 0) {
      offer_choices(argument);
      return found;
    }
  }
  for (const Argument& argument : arguments) {
    if (argument.names.empty()) offer_choices(argument);
    if (!typed.starts_with('-')) continue;
    for (const std::string& name : argument.names) found.push_back({name, argument.description});
  }
  return found;
}

}  // namespace

std::string_view completion_script(std::string_view shell) {
  if (shell == "bash") return bash_script;
  return shell == "zsh" ? zsh_script : fish_script;
}

std::vector<Completion> complete(const std::vector<Completion>& commands, std::span<char*> words) {
  if (words.empty()) return {};
  const std::string typed = words.back();
  const std::span<char*> before = words.first(words.size() - 1);
  std::vector<Completion> found;
  if (before.empty()) {
    found = typed.starts_with('-') ? candidates(arguments_in(help_of("")), "", typed) : commands;
  } else if (const auto command = std::ranges::find(commands, before.front(), &Completion::word);
             command != commands.end() && std::ranges::count(before, std::string_view("--")) == 0) {
    found = candidates(arguments_in(help_of(command->word)), before.back(), typed);
  }
  std::erase_if(found, [&](const Completion& each) { return !each.word.starts_with(typed); });
  return found;
}

}  // namespace rankscope::cli
