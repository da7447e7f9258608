#include "viewer/check/shell/conditions.h"

#include <re2/re2.h>

#include <algorithm>
#include <filesystem>

#include "formats/base/terminal.h"
#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {
namespace {

constexpr std::pair<std::string_view, std::string_view> numeric_tests[] = {
    {"-eq", "=="}, {"-ne", "!="}, {"-lt", "<"}, {"-le", "<="}, {"-gt", ">"}, {"-ge", ">="}};

bool is_comparison(std::string_view word) {
  return word == "=" || word == "==" || word == "!=" || word == "=~" || word == "<" ||
         word == ">" ||
         std::ranges::any_of(numeric_tests, [&](const auto& test) { return test.first == word; });
}

class Test {
 public:
  Test(const Words& words, bool extended, Expander& expander)
      : words_(words), extended_(extended), expander_(expander) {}

  Truth any(int depth) {
    Truth truth = all(depth);
    while (take(extended_ ? "||" : "-o")) truth = either(truth, all(depth));
    return truth;
  }

 private:
  bool take(std::string_view word) {
    if (at_ == words_.size() || words_[at_] != word) return false;
    ++at_;
    return true;
  }

  std::string operand() { return extended_ ? expander_.text(words_[at_++]) : words_[at_++]; }

  [[nodiscard]] Truth undecided() const {
    return {{}, {{"[ " + text::excerpt(readable(join(words_))) + " ]"}}};
  }

  Truth all(int depth) {
    Truth truth = one(depth);
    while (take(extended_ ? "&&" : "-a")) truth = both(truth, one(depth));
    return truth;
  }

  Truth is_empty(const std::string& value) {
    if (expander_.is_empty(value)) return {true};
    return is_only_marks(value) ? Truth::depending_on(value) : Truth{false};
  }

  Truth one(int depth) {
    const size_t left = words_.size() - at_;
    if (left == 0) return {false};
    if (depth > max_nesting) return undecided();
    if (left >= 3 && is_comparison(words_[at_ + 1])) return comparison();
    if (take("!")) return !one(depth + 1);
    if (take("(")) {
      Truth truth = any(depth + 1);
      take(")");
      return truth;
    }
    const std::string& op = words_[at_];
    if (left == 1 || op.size() != 2 || op[0] != '-') return !is_empty(operand());
    ++at_;
    const std::string value = operand();
    if (op == "-z") return is_empty(value);
    if (op == "-n") return !is_empty(value);
    if (op == "-v") return !is_empty(expander_.value_of(value));
    // A file that is missing here may exist where the job runs.
    std::error_code ignored;
    if ((op == "-e" && std::filesystem::exists(value, ignored)) ||
        (op == "-f" && std::filesystem::is_regular_file(value, ignored)) ||
        (op == "-d" && std::filesystem::is_directory(value, ignored))) {
      return {true};
    }
    return undecided();
  }

  Truth comparison() {
    const std::string a = operand();
    const std::string& op = words_[at_++];
    const bool equality = op == "=" || op == "==" || op == "!=";
    const std::string b = extended_ && equality ? expander_.pattern(words_[at_++]) : operand();
    if (equality && b.empty()) return op == "!=" ? !is_empty(a) : is_empty(a);
    if (!is_known(a + b)) return Truth::depending_on(a + b);
    if (equality) return {(extended_ ? matches(b, a) : a == b) == (op != "!=")};
    if (op == "<" || op == ">") return {op == "<" ? a < b : a > b};
    if (op == "=~") {
      // Quoting changes what the expression means, and groups set BASH_REMATCH.
      const bool quoted = words_[at_ - 1].find_first_of("\"'\\") != std::string::npos;
      if (quoted && b.find_first_of(".[]()*+?{}|^$") != std::string::npos) return undecided();
      const RE2 expression(b, RE2::Quiet);
      expander_.charge(size_t{1} << 16);
      return expression.ok() ? Truth{RE2::PartialMatch(a, expression)} : undecided();
    }
    if (!extended_ && (!to_integer(a) || !to_integer(b))) return {false};
    const auto* test =
        std::ranges::find_if(numeric_tests, [&](auto& one) { return one.first == op; });
    return is_nonzero("(" + (a.empty() ? "0" : a) + ")" + std::string(test->second) + "(" +
                          (b.empty() ? "0" : b) + ")",
                      expander_);
  }

  const Words& words_;
  bool extended_;
  Expander& expander_;
  size_t at_ = 0;
};

}  // namespace

Truth both(const Truth& a, const Truth& b) {
  if (a.value == false || b.value == false) return {false};
  if (a.value) return b;
  Truth truth = a;
  truth.cause.names.insert(b.cause.names.begin(), b.cause.names.end());
  return truth;
}

Truth is_nonzero(std::string_view expression, Expander& expander) {
  const std::string value = expander.arithmetic(expression);
  return is_known(value) ? Truth{value != "0"} : Truth::depending_on(value);
}

Truth evaluate_test(const Words& words, bool extended, Expander& expander) {
  return Test(words, extended, expander).any(0);
}

}  // namespace rankscope::check::shell
