#include <algorithm>
#include <charconv>

#include "formats/base/terminal.h"
#include "viewer/check/shell/expansion.h"
#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {
namespace {

struct Operator {
  std::string_view symbol;
  int precedence;
};

// Longer symbols come first.
constexpr Operator operators[] = {{"||", 1}, {"&&", 2}, {"==", 6}, {"!=", 6},  {"<=", 7},
                                  {">=", 7}, {"<<", 8}, {">>", 8}, {"**", 11}, {"|", 3},
                                  {"^", 4},  {"&", 5},  {"<", 7},  {">", 7},   {"+", 9},
                                  {"-", 9},  {"*", 10}, {"/", 10}, {"%", 10}};

// Sums and products wrap around, as the shell's do.
int64_t apply(std::string_view op, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  if (op == "/" || op == "%") {
    if (b == 0) throw SyntaxError("division by zero");
    if (b == -1) return op == "/" ? static_cast<int64_t>(0 - x) : 0;
    return op == "/" ? a / b : a % b;
  }
  if (op == "**") {
    if (b < 0 || b > 4096) throw SyntaxError("bad exponent");
    uint64_t power = 1;
    for (int64_t i = 0; i < b; ++i) power *= x;
    return static_cast<int64_t>(power);
  }
  const std::pair<std::string_view, uint64_t> results[] = {{"+", x + y},
                                                           {"-", x - y},
                                                           {"*", x * y},
                                                           {"<<", x << (y & 63)},
                                                           {">>", a >> (y & 63)},
                                                           {"|", x | y},
                                                           {"^", x ^ y},
                                                           {"&", x & y},
                                                           {"<", a < b},
                                                           {">", a > b},
                                                           {"<=", a <= b},
                                                           {">=", a >= b},
                                                           {"==", a == b},
                                                           {"!=", a != b},
                                                           {"&&", a != 0 && b != 0},
                                                           {"||", a != 0 || b != 0}};
  return static_cast<int64_t>(
      std::ranges::find(results, op, &std::pair<std::string_view, uint64_t>::first)->second);
}

// Values are decimal text or marks.
class Calculator {
 public:
  Calculator(std::string_view text, const ArithmeticScope& scope, int depth)
      : text_(text), scope_(scope), depth_(depth) {}

  std::string whole() {
    if (done()) return "0";
    std::string value = assignment();
    while (take(",")) value = assignment();
    if (!done()) throw SyntaxError("not an expression");
    return value;
  }

 private:
  bool done() {
    text_.remove_prefix(std::min(text_.find_first_not_of(" \t\n"), text_.size()));
    return text_.empty();
  }

  bool take(std::string_view symbol) {
    if (done() || !text_.starts_with(symbol)) return false;
    text_.remove_prefix(symbol.size());
    return true;
  }

  std::string name() {
    size_t length = done() ? 0 : name_length(text_);
    if (length > 0 && text_.substr(length).starts_with('[')) length = text_.find(']') + 1;
    std::string found(text_.substr(0, length));
    text_.remove_prefix(length);
    return found;
  }

  // A variable may hold an expression.
  std::string read(const std::string& variable) {
    if (skipping_) return "1";
    const std::string value = scope_.read(variable);
    return Calculator(value, scope_, depth_ + 1).whole();
  }

  std::string write(const std::string& variable, const std::string& value) {
    if (!skipping_) scope_.write(variable, value);
    return value;
  }

  [[nodiscard]] std::string combine(std::string_view op, const std::string& a,
                                    const std::string& b) const {
    const auto left = to_integer(a);
    const auto right = to_integer(b);
    if (skipping_) return "1";
    return left && right ? std::to_string(apply(op, *left, *right)) : derived_from(a + b);
  }

  // Parses an operand that may not be evaluated, such as the other half of a ?:.
  template <typename Parse>
  std::string operand(bool skipped, const Parse& parse) {
    const bool before = skipping_;
    skipping_ = before || skipped;
    std::string value = parse();
    skipping_ = before;
    return value;
  }

  void descend() {
    if (++depth_ > max_nesting) throw SyntaxError("nested too deep");
  }

  std::string assignment() {
    descend();
    const std::string_view start = text_;
    const std::string variable = name();
    std::string value;
    for (const std::string_view op : {"=", "+=", "-=", "*=", "/=", "%="}) {
      if (variable.empty() || done() || text_.starts_with("==") || !take(op)) continue;
      value = assignment();
      value = write(variable, op == "=" ? value : combine(op.substr(0, 1), read(variable), value));
      break;
    }
    if (value.empty()) {
      text_ = start;
      value = ternary();
    }
    --depth_;
    return value;
  }

  std::string ternary() {
    std::string test = binary(1);
    if (!take("?")) return test;
    const std::string yes = operand(test == "0", [&] { return assignment(); });
    if (!take(":")) throw SyntaxError("? without :");
    const std::string no = operand(test != "0" && is_known(test), [&] { return assignment(); });
    if (!is_known(test)) return yes == no ? yes : test;
    return test == "0" ? no : yes;
  }

  std::string binary(int least) {
    descend();
    std::string left = unary();
    while (!done()) {
      const Operator* op = std::ranges::find_if(
          operators, [&](const Operator& one) { return text_.starts_with(one.symbol); });
      if (op == std::end(operators) || op->precedence < least) break;
      take(op->symbol);
      const bool decided = is_known(left) && op->symbol == (left == "0" ? "&&" : "||");
      const int tighter = op->precedence + (op->symbol == "**" ? 0 : 1);
      left = combine(op->symbol, left, operand(decided, [&] { return binary(tighter); }));
    }
    --depth_;
    return left;
  }

  std::string unary() {
    constexpr int tightest = 12;
    for (const std::string_view op : {"++", "--"}) {
      if (!take(op)) continue;
      const std::string variable = name();
      if (variable.empty()) return binary(tightest);
      return write(variable, combine(op.substr(1), read(variable), "1"));
    }
    if (take("-")) return combine("-", "0", binary(tightest));
    if (take("+")) return binary(tightest);
    if (take("!")) return combine("==", "0", binary(tightest));
    if (take("~")) return combine("^", "-1", binary(tightest));
    if (take("(")) {
      std::string value = assignment();
      if (!take(")")) throw SyntaxError("( without )");
      return value;
    }
    const std::string variable = name();
    if (variable.empty()) return number();
    std::string value = read(variable);
    for (const std::string_view op : {"++", "--"}) {
      if (take(op)) write(variable, combine(op.substr(1), value, "1"));
    }
    return value;
  }

  std::string number() {
    const std::string_view token = text_.substr(0, text_.find_first_of(" \t\n+-*/%()<>=!&|^?:,"));
    text_.remove_prefix(token.size());
    if (!is_known(token)) return derived_from(token);
    const bool hexadecimal = token.starts_with("0x");
    const std::string_view digits = token.substr(hexadecimal                ? 2
                                                 : token.starts_with("10#") ? 3
                                                                            : 0);
    const int base = hexadecimal ? 16 : token.starts_with('0') ? 8 : 10;
    int64_t value = 0;
    const auto [end, error] =
        std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
    if (error != std::errc{} || end != digits.data() + digits.size()) {
      throw SyntaxError("not a whole number");
    }
    return std::to_string(value);
  }

  std::string_view text_;
  const ArithmeticScope& scope_;
  int depth_;
  bool skipping_ = false;
};

}  // namespace

std::string calculate(std::string_view expression, const ArithmeticScope& scope) {
  try {
    return Calculator(expression, scope, 0).whole();
  } catch (const SyntaxError&) {
    if (!is_known(expression)) return derived_from(expression);
    return mark({{"$((" + text::excerpt(expression) + "))"}});
  }
}

}  // namespace rankscope::check::shell
