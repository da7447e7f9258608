#include "viewer/check/shell/interpreter.h"

#include <utility>

#include "formats/base/input_error.h"
#include "formats/base/terminal.h"

namespace rankscope::check::shell {
namespace {

using Kind = Node::Kind;

// A loop that polls or retries may never end. After so many passes, its end is unknown.
constexpr int most_passes = 2000;
constexpr size_t cost_of_command = 1024;

Truth succeed() { return {}; }

}  // namespace

Interpreter::Interpreter(const Setting& setting)
    : setting_(setting), expander_(setting.environment, script_, [this](std::string_view text) {
        return substitute(text);
      }) {}

Truth Interpreter::run(const Node& node) {
  if (++depth_ > 4 * max_nesting) {
    throw InputError(place_of(node) + ": functions or scripts call each other too deeply");
  }
  expander_.charge(cost_of_command);
  Truth truth = run_kind(node);
  --depth_;
  return truth;
}

Truth Interpreter::run_kind(const Node& node) {
  const auto first = [&] { return run(node.children[0]); };
  switch (node.kind) {
    case Kind::simple:
      return run_simple(node);
    case Kind::list:
      return run_list(node);
    case Kind::chain:
      return run_chain(node);
    case Kind::negation:
      return !first();
    case Kind::pipeline:
      return run_pipeline(node);
    case Kind::subshell:
      return isolated(first);
    case Kind::condition:
      return run_condition(node.children);
    case Kind::loop:
      return run_loop([&] { return node.words[0] == "until" ? !first() : first(); },
                      [&] { return run(node.children[1]); });
    case Kind::for_each:
      return run_for_each(node);
    case Kind::for_count:
      expander_.arithmetic(node.words[0]);
      return run_loop([&] { return is_nonzero(node.words[1], expander_); },
                      [&] {
                        first();
                        return is_nonzero(node.words[2], expander_);
                      });
    case Kind::choice:
      return run_choice(expander_.text(node.words[0]), node.children);
    case Kind::function:
      functions_[node.words[0]] = node.body;
      return {};
    case Kind::arithmetic:
      return is_nonzero(node.words[0], expander_);
    case Kind::test:
      return evaluate_test(node.words, true, expander_);
  }
  return {};
}

Truth Interpreter::run_list(const Node& node) {
  Truth truth;
  for (const Node& child : node.children) {
    if (flow_ != Flow::normal) break;
    truth = run(child);
  }
  return truth;
}

Truth Interpreter::run_chain(const Node& node) {
  const int64_t assumptions = expander_.assumptions;
  Truth truth = run(node.children[0]);
  const int assumed = expander_.assumptions > assumptions ? 1 : 0;
  assumed_branches_ += assumed;
  for (size_t i = 1; i < node.children.size() && flow_ == Flow::normal; ++i) {
    const bool needs_success = node.words[i - 1] == "&&";
    Truth next;
    branch([&] { return needs_success ? truth : !truth; },
           [&] { return next = run(node.children[i]); }, succeed);
    truth = needs_success ? both(truth, next) : either(truth, next);
  }
  assumed_branches_ -= assumed;
  return truth;
}

Truth Interpreter::run_pipeline(const Node& node) {
  auto outer = std::exchange(output_, {});
  Truth truth;
  for (const Node& child : node.children) {
    piped_ = std::exchange(output_, "");
    truth = isolated([&] { return run(child); });
  }
  piped_.reset();
  if (outer) *outer += output_.value_or("");
  output_ = std::move(outer);
  return truth;
}

Truth Interpreter::run_condition(std::span<const Node> parts) {
  if (parts.size() < 2) return parts.empty() ? Truth{} : run(parts[0]);
  return branch([&] { return run(parts[0]); }, [&] { return run(parts[1]); },
                [&] { return run_condition(parts.subspan(2)); });
}

Truth Interpreter::run_choice(const std::string& subject, std::span<const Node> cases) {
  if (cases.empty()) return {};
  const auto test = [&] {
    Truth truth{false};
    for (const std::string& word : cases[0].words) {
      const std::string pattern = expander_.pattern(word);
      const bool decided = pattern == "*" || is_known(subject + pattern);
      truth = either(truth, decided ? Truth{matches(pattern, subject)}
                                    : Truth::depending_on(subject + pattern));
    }
    return truth;
  };
  return branch(
      test, [&] { return run(cases[0]); }, [&] { return run_choice(subject, cases.subspan(1)); });
}

Truth Interpreter::run_loop(const Action& goes_on, const Action& body) {
  for (int pass = 0; flow_ == Flow::normal; ++pass) {
    Truth truth = goes_on();
    if (truth.value == false) break;
    if (pass == most_passes) truth = {{}, {{"a loop without a known end"}}};
    // One pass that may or may not happen makes all that the loop changes unknown.
    branch([&] { return truth; }, body, succeed);
    if (flow_ == Flow::next_pass) flow_ = Flow::normal;
    if (!truth.value) break;
  }
  if (flow_ == Flow::leave_loop) flow_ = Flow::normal;
  return {};
}

Truth Interpreter::run_for_each(const Node& node) {
  Words items;
  for (const std::string& word : std::span(node.words).subspan(1)) {
    std::ranges::move(expander_.fields(word), std::back_inserter(items));
  }
  size_t next = 0;
  return run_loop([&] { return Truth{next < items.size()}; },
                  [&] {
                    expander_.set(node.words[0], items[next++]);
                    return run(node.children[0]);
                  });
}

Variables Interpreter::copy_variables() {
  for (const auto& [name, variable] : expander_.variables) {
    for (const std::string& item : variable.items)
      expander_.charge(item.size() + sizeof(std::string));
    expander_.charge(name.size() + sizeof variable);
  }
  return expander_.variables;
}

Truth Interpreter::branch(const Action& test, const Action& yes, const Action& no) {
  if (++depth_ > 4 * max_nesting) throw InputError("the script has too many branches in a row");
  const int64_t assumptions = expander_.assumptions;
  Truth truth = test();
  const int assumed = expander_.assumptions > assumptions ? 1 : 0;
  assumed_branches_ += assumed;
  if (truth.value) {
    truth = *truth.value ? yes() : no();
  } else {
    const auto depended_on = depends_on_;
    depends_on_.insert(truth.cause.names.begin(), truth.cause.names.end());
    const auto printed = output_;
    Variables other = copy_variables();
    const Truth first = yes();
    const Flow first_flow = std::exchange(flow_, Flow::normal);
    const auto first_output = std::exchange(output_, printed);
    std::swap(other, expander_.variables);
    const Truth second = no();
    // A branch that exits launches nothing more, so its variables do not matter.
    if (flow_ == Flow::exit) {
      expander_.variables = std::move(other);
      flow_ = first_flow;
      output_ = first_output;
    } else if (first_flow != Flow::exit) {
      expander_.variables = merge(other, expander_.variables, truth.cause);
      if (flow_ != first_flow) flow_ = Flow::normal;
      if (output_ != first_output) output_ = printed.value_or("") + mark(truth.cause);
    }
    depends_on_ = depended_on;
    if (first.value && first.value == second.value) truth = first;
  }
  assumed_branches_ -= assumed;
  --depth_;
  return truth;
}

Truth Interpreter::isolated(const Action& action) {
  Variables before = copy_variables();
  ++subshells_;
  Truth truth = action();
  --subshells_;
  expander_.variables = std::move(before);
  flow_ = Flow::normal;
  return truth;
}

std::string Interpreter::substitute(std::string_view text) {
  auto outer = std::exchange(output_, "");
  isolated([&] { return run_text(std::string(text), 0); });
  std::string printed = std::exchange(output_, std::move(outer)).value_or("");
  printed.erase(printed.find_last_not_of('\n') + 1);
  return printed;
}

}  // namespace rankscope::check::shell
