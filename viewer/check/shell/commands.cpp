// Simple commands: builtins, functions and other scripts are followed, and programs are only noted.
#include <absl/strings/match.h>
#include <fmt/core.h>
#include <re2/re2.h>

#include <algorithm>
#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"
#include "formats/base/text_file.h"
#include "viewer/check/shell/interpreter.h"
#include "viewer/check/shell/utilities.h"

namespace rankscope::check::shell {
namespace {

namespace fs = std::filesystem;

constexpr size_t most_script_mebibytes = 1;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, word) != choices.end();
}

Words from(const Words& words, size_t first) {
  return {words.begin() + static_cast<ptrdiff_t>(std::min(first, words.size())), words.end()};
}

std::string load(const fs::path& path) {
  std::string script = without_marks(text::read_text(
      path, most_script_mebibytes, "if it is no launch script but data, give it with --data-path"));
  static const RE2 hard_space(R"((?m)^[^#\n]*?(\xc2\xa0[-$\\]|--[\w-]+\xc2\xa0))", RE2::Latin1);
  if (re2::StringPiece found; RE2::PartialMatch(script, hard_space, &found)) {
    text::refuse(path, fmt::format("line {} has a no-break space (U+00A0), as copied from a web "
                                   "page, which Bash does not take for a blank; replace each one",
                                   text::line_number(script, found.data() - script.data())));
  }
  return script;
}

bool is_script_name(std::string_view word) {
  return word.ends_with(".sh") || word.ends_with(".bash") || word.ends_with(".slurm") ||
         word.ends_with(".sbatch");
}

}  // namespace

Script Interpreter::read(const fs::path& path) && {
  const std::string text = load(path);
  Node all;
  try {
    all = parse(text);
  } catch (const SyntaxError& error) {
    text::refuse(path, fmt::format("cannot be read as a Bash script: {}", error.what()));
  }
  file_ = path;
  script_.slurm = slurm_variables(sbatch_options(text));
  for (const auto& [name, value] : script_.slurm) expander_.set(name, value);
  for (const char* name : {"0", "BASH_SOURCE"}) expander_.set(name, without_marks(path.native()));
  std::error_code ignored;
  expander_.set("PWD", without_marks(fs::current_path(ignored).native()));
  Words& arguments = expander_.variables["@"].items;
  std::ranges::transform(setting_.arguments, std::back_inserter(arguments), without_marks);
  run(all);
  return std::move(script_);
}

std::string Interpreter::place_of(const Node& node) const {
  return fmt::format("{}:{}", file_.filename().string(), node.line);
}

Truth Interpreter::run_simple(const Node& node) {
  const auto name = std::ranges::find(node.words, size_t{0}, assignment_sign);
  const auto assign_all = [&] {
    std::for_each(node.words.begin(), name, [&](auto& word) { expander_.assign(word); });
  };
  if (name != node.words.end() &&
      is_one_of(*name, {"export", "local", "declare", "readonly", "typeset"})) {
    declare({name, node.words.end()});
    return {};
  }
  Words words;
  std::for_each(name, node.words.end(), [&](const std::string& word) {
    std::ranges::move(expander_.fields(word), std::back_inserter(words));
  });
  if (words.empty()) {
    assign_all();
    return {};
  }
  // Assignments before a command last only as long as it does.
  Variables hidden;
  Words names;
  std::for_each(node.words.begin(), name, [&](const std::string& word) {
    names.push_back(word.substr(0, name_length(word)));
    const auto before = expander_.variables.find(names.back());
    if (before != expander_.variables.end()) hidden.insert(*before);
  });
  assign_all();
  Truth truth = run_words(words, node);
  for (const std::string& variable : names) expander_.variables.erase(variable);
  expander_.variables.merge(hidden);
  return truth;
}

void Interpreter::declare(const Words& words) {
  std::string options;
  for (const std::string& word : from(words, 1)) {
    if (word.starts_with('-')) {
      options += word;
      continue;
    }
    const size_t sign = assignment_sign(word);
    if (sign == 0 && name_length(word) < word.size()) {
      // As in export "$NAME=$VALUE".
      for (const std::string& field : expander_.fields(word)) {
        const size_t at = assignment_sign(field);
        if (at > 0) expander_.set(field.substr(0, at), field.substr(at + 1));
      }
      continue;
    }
    const std::string name = word.substr(0, name_length(word));
    const auto has = [&](char option) { return absl::StrContains(options, option); };
    if (!hidden_.empty() && words[0] != "export" && words[0] != "readonly" && !has('g')) {
      const auto before = expander_.variables.find(name);
      hidden_.back().try_emplace(
          name, before == expander_.variables.end() ? std::optional<Variable>() : before->second);
      if (sign == 0) expander_.variables[name] = {};
    }
    if (has('A')) expander_.variables[name] = {.associative = true};
    if (has('a')) expander_.variables.try_emplace(name);
    expander_.assign(word);
    if (sign > 0 && has('i')) expander_.set(name, expander_.arithmetic(name));
  }
}

Truth Interpreter::with_arguments(const Words& arguments, const Action& action) {
  Variable outer = std::exchange(expander_.variables["@"], {arguments});
  Truth truth = action();
  expander_.variables["@"] = std::move(outer);
  return truth;
}

Truth Interpreter::call(const Node& body, const Words& arguments) {
  hidden_.emplace_back();
  Truth truth = with_arguments(arguments, [&] { return run(body); });
  if (flow_ == Flow::leave_function) flow_ = Flow::normal;
  for (auto& [name, variable] : hidden_.back()) {
    expander_.variables.erase(name);
    if (variable) expander_.variables[name] = std::move(*variable);
  }
  hidden_.pop_back();
  return truth;
}

Truth Interpreter::run_words(const Words& words, const Node& node) {
  if (const auto function = functions_.find(words[0]); function != functions_.end()) {
    // It may define itself anew.
    const std::shared_ptr<const Node> body = function->second;
    return call(*body, from(words, 1));
  }
  if (auto truth = run_builtin(words, node)) return *truth;
  if (auto truth = run_inner_shell(words, node)) return *truth;
  return run_program(words, node);
}

// An `exit` that is reached only because an argument is missing is ignored. One that is always
// reached is noted, and reading goes on, to find what the script would have launched.
void Interpreter::leave(const Node& node) {
  if (!depends_on_.empty() || (subshells_ > 0 && assumed_branches_ == 0)) {
    flow_ = Flow::exit;
  } else if (assumed_branches_ == 0 && script_.early_exit.empty()) {
    script_.early_exit = place_of(node);
    script_.commands_before_exit = script_.commands.size();
  }
}

std::optional<Truth> Interpreter::run_builtin(const Words& words, const Node& node) {
  const std::string& name = words[0];
  Words rest = from(words, 1);
  if (name == "[" || name == "test") {
    if (name == "[" && !rest.empty()) rest.pop_back();
    return evaluate_test(rest, false, expander_);
  }
  if (name == "false") return Truth{false};
  if (name == "eval") return run_text(join(rest), node.line);
  if (name == "read" || name == "mapfile" || name == "readarray") return read_input(words, node);
  if ((name == "source" || name == ".") && !rest.empty())
    return run_file(rest[0], from(rest, 1), true);
  Words& arguments = expander_.variables["@"].items;
  if (name == "getopts" && arguments.empty()) return Truth{false};
  if (name == "return") {
    flow_ = Flow::leave_function;
    return rest.empty() || is_known(rest[0]) ? Truth{rest.empty() || rest[0] == "0"}
                                             : Truth::depending_on(rest[0]);
  }
  if (name == "exit") {
    leave(node);
  } else if (name == "break" || name == "continue") {
    flow_ = name == "break" ? Flow::leave_loop : Flow::next_pass;
  } else if (name == "shift") {
    arguments = from(arguments, rest.empty() ? 1 : to_integer(rest[0]).value_or(1));
  } else if (name == "set") {
    if (!rest.empty() && rest[0] == "--") arguments = from(rest, 1);
  } else if (name == "let") {
    for (const std::string& expression : rest) expander_.arithmetic(expression);
  } else if (name == "unset") {
    for (const std::string& variable : rest) expander_.variables[variable] = {};
  } else if (name == "cd" && !rest.empty()) {
    expander_.set(
        "PWD",
        (fs::path(expander_.value_of("PWD")) / rest.back() / "").lexically_normal().parent_path());
  } else if (name == "printf" && rest.size() > 2 && rest[0] == "-v") {
    Words plain = from(rest, 1);
    plain[0] = name;
    expander_.set(rest[1], output_of(plain, {}, "", expander_).value_or(mark({{"$" + rest[1]}})));
  } else if (name != "true" && name != ":") {
    return {};
  }
  return Truth{};
}

std::optional<std::string> Interpreter::input_of(const Node& node) {
  if (!node.input) return std::exchange(piped_, {});
  if (node.input->form == HereDocument::Form::word) return expander_.text(node.input->text) + "\n";
  return node.input->form == HereDocument::Form::document ? expander_.document(node.input->text)
                                                          : node.input->text;
}

Truth Interpreter::read_input(const Words& words, const Node& node) {
  Words names;
  bool array = false;
  bool whole = false;
  for (size_t i = 1; i < words.size(); ++i) {
    if (!words[i].starts_with('-')) {
      names.push_back(words[i]);
      continue;
    }
    array = array || absl::StrContains(words[i], 'a');
    whole = whole || words[i].ends_with('d');
    if (words[i].ends_with('d') || words[i].ends_with('p')) ++i;
  }
  const auto input = input_of(node);
  if (!input || words[0] != "read" || names.empty() || is_only_marks(join(split(*input), ""))) {
    for (const std::string& name : names) expander_.set(name, mark({{"$" + name}}));
    return {{}, {{"the input of read"}}};
  }
  const std::string separators =
      expander_.variables.contains("IFS") ? expander_.value_of("IFS") : " \t\n";
  const Words fields = split(whole ? *input : input->substr(0, input->find('\n')), separators);
  for (size_t i = 0; i < names.size(); ++i) {
    Words own = from(fields, i);
    if (i + 1 < names.size()) own.resize(1);
    expander_.variables[names[i]] = {array ? own : Words{join(own, separators.substr(0, 1))}};
  }
  return {};
}

Truth Interpreter::run_text(const std::string& text, int line) {
  expander_.charge(16 * text.size());
  Node all;
  try {
    all = parse(text, line);
  } catch (const SyntaxError&) {
    return run_program({text}, {.line = line});
  }
  return run(all);
}

// A relative name is looked for in the working directory, and then beside the script.
Truth Interpreter::run_file(const std::string& name, const Words& arguments, bool sourced) {
  for (const fs::path& folder : {fs::path(expander_.value_of("PWD")), file_.parent_path()}) {
    std::error_code ignored;
    if (!fs::is_regular_file(folder / name, ignored)) continue;
    Node all;
    try {
      const std::string text = load(folder / name);
      expander_.charge(16 * text.size());
      all = parse(text);
      if (script_.slurm.empty() && !sourced) {
        script_.slurm = slurm_variables(sbatch_options(text));
        for (const auto& [variable, value] : script_.slurm) expander_.set(variable, value);
      }
    } catch (const std::runtime_error&) {
      break;
    }
    const fs::path outer = std::exchange(file_, folder / name);
    expander_.set("BASH_SOURCE", file_);
    if (!sourced) expander_.set("0", file_);
    const Action action = [&] { return run(all); };
    Truth truth = sourced && arguments.empty() ? action() : with_arguments(arguments, action);
    if (flow_ == Flow::leave_function) flow_ = Flow::normal;
    file_ = outer;
    expander_.set("BASH_SOURCE", file_);
    return truth;
  }
  script_.unread.push_back(readable(name));
  return {{}, {{readable(name)}}};
}

// Follows `... bash -c TEXT`, `... bash FILE`, `... FILE.sh`, `ssh HOST TEXT` and `bash <<END`.
std::optional<Truth> Interpreter::run_inner_shell(const Words& words, const Node& node) {
  const bool starts_others =
      !is_known(words[0]) ||
      is_one_of(fs::path(words[0]).filename().native(),
                {"srun", "sbatch", "mpirun", "mpiexec", "docker", "podman", "singularity",
                 "apptainer", "enroot", "nohup", "exec", "env", "time", "timeout", "sudo", "setsid",
                 "ssh", "pdsh", "torchrun"});
  for (size_t at = 0; at < (starts_others ? words.size() : 1); ++at) {
    const bool is_shell = is_one_of(fs::path(words[at]).filename().native(), {"bash", "sh", "zsh"});
    size_t first = is_shell ? at + 1 : at;
    bool is_text = at > 1 && at + 1 == words.size() && is_one_of(words[0], {"ssh", "pdsh"});
    for (; is_shell && first < words.size() && words[first].starts_with('-'); ++first) {
      is_text = is_text || (!is_flag(words[first]) && absl::StrContains(words[first], 'c'));
    }
    const bool has_document = node.input && (is_shell || words[at] == "sbatch");
    if (!has_document &&
        (first == words.size() || !(is_shell || is_text || is_script_name(words[at]))))
      continue;
    const Words outer = outer_words_;
    outer_words_.insert(outer_words_.end(), words.begin(),
                        words.begin() + static_cast<ptrdiff_t>(at));
    const size_t unread = script_.unread.size();
    Truth truth = isolated([&] {
      if (has_document) return run_text(input_of(node).value_or(""), node.line + 1);
      if (!is_text) return run_file(words[first], from(words, first + 1), false);
      return with_arguments(from(words, first + 2),
                            [&] { return run_text(words[first], node.line); });
    });
    outer_words_ = outer;
    // A wrapper that is not here probably passes its flags on.
    if (!is_text && script_.unread.size() > unread &&
        script_.unread.back() == readable(words[first - (first == words.size() ? 1 : 0)]))
      return {};
    return truth;
  }
  return {};
}

Truth Interpreter::run_program(const Words& words, const Node& node) {
  const auto input = input_of(node);
  const auto printed = output_of(words, input, expander_.value_of("PWD"), expander_);
  const std::string name = "$(" + text::excerpt(readable(join(words)), 40) + ")";
  if (output_ && !node.redirected) {
    // A filter of something unknown is named after that.
    const bool inherits = input && !is_known(*input);
    *output_ += printed.value_or(inherits ? derived_from(*input) : mark({{name}}));
    expander_.charge(output_->size());
  }
  if (printed) return {};
  Command command{outer_words_, {}, place_of(node), depends_on_};
  command.words.insert(command.words.end(), words.begin(), words.end());
  for (const std::string& watched : setting_.watched) {
    const auto variable = expander_.variables.find(watched);
    if (variable == expander_.variables.end() || variable->second.items.empty()) continue;
    command.variables[watched] = variable->second.items[0];
  }
  for (const std::string& word : command.words) expander_.charge(word.size() + sizeof(std::string));
  script_.commands.push_back(std::move(command));
  return {{}, {{name}}};
}

Script read_script(const fs::path& path, const Setting& setting) {
  return Interpreter(setting).read(path);
}

}  // namespace rankscope::check::shell
