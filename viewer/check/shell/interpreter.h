// Walks a script's syntax. interpreter.cpp has the control flow, and commands.cpp simple commands.
#pragma once

#include <span>

#include "viewer/check/shell/conditions.h"
#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {

class Interpreter {
 public:
  explicit Interpreter(const Setting& setting);

  Script read(const std::filesystem::path& path) &&;

 private:
  enum class Flow : uint8_t { normal, next_pass, leave_loop, leave_function, exit };
  using Action = std::function<Truth()>;

  Truth run(const Node& node);
  Truth run_kind(const Node& node);
  Truth run_list(const Node& node);
  Truth run_chain(const Node& node);
  Truth run_pipeline(const Node& node);
  Truth run_condition(std::span<const Node> parts);
  Truth run_choice(const std::string& subject, std::span<const Node> cases);
  Truth run_loop(const Action& goes_on, const Action& body);
  Truth run_for_each(const Node& node);

  // Takes one branch, or both if `test` is unknown, and then keeps what they agree on.
  Truth branch(const Action& test, const Action& yes, const Action& no);
  // Undoes the action's changes to the variables, as a process of its own would.
  Truth isolated(const Action& action);
  Variables copy_variables();
  std::string substitute(std::string_view text);

  Truth run_simple(const Node& node);
  Truth run_words(const Words& words, const Node& node);
  std::optional<Truth> run_builtin(const Words& words, const Node& node);
  Truth run_program(const Words& words, const Node& node);
  std::optional<Truth> run_inner_shell(const Words& words, const Node& node);
  Truth run_text(const std::string& text, int line);
  Truth run_file(const std::string& name, const Words& arguments, bool sourced);
  Truth with_arguments(const Words& arguments, const Action& action);
  Truth call(const Node& body, const Words& arguments);
  void declare(const Words& words);
  Truth read_input(const Words& words, const Node& node);
  std::optional<std::string> input_of(const Node& node);
  void leave(const Node& node);
  [[nodiscard]] std::string place_of(const Node& node) const;

  const Setting& setting_;
  Script script_;
  Expander expander_;
  std::map<std::string, std::shared_ptr<const Node>> functions_;
  // For each running function, what its local variables hide.
  std::vector<std::map<std::string, std::optional<Variable>>> hidden_;
  Flow flow_ = Flow::normal;
  int depth_ = 0;
  int assumed_branches_ = 0;  // taken only because something is not set
  int subshells_ = 0;
  std::set<std::string> depends_on_;
  Words outer_words_;  // of the programs that started this shell
  std::filesystem::path file_;
  std::optional<std::string> piped_;
  std::optional<std::string> output_;  // collected inside $( ) and pipelines
};

}  // namespace rankscope::check::shell
