#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "formats/base/terminal.h"
#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {
namespace {

using Kind = Node::Kind;
constexpr size_t npos = std::string_view::npos;
constexpr std::string_view word_ends = " \t\n;&|<>()";

class Parser {
 public:
  Parser(std::string_view text, int first_line) : text_(text), line_(first_line) {}

  Node script() {
    Node all = list();
    if (at_ < text_.size()) unexpected();
    return all;
  }

 private:
  struct PendingDocument {
    std::string delimiter;
    std::shared_ptr<HereDocument> input;
  };

  int line() {
    for (; counted_ < at_; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  [[noreturn]] void fail(std::string_view problem) {
    throw SyntaxError(fmt::format("line {}: {}", line(), problem));
  }

  [[nodiscard]] std::string rest_of_line() const {
    return text::excerpt(text_.substr(at_, text_.find('\n', at_) - at_));
  }

  [[noreturn]] void unexpected() { fail(fmt::format("`{}` is out of place", rest_of_line())); }

  [[nodiscard]] bool sees(std::string_view text) const {
    return text_.substr(at_).starts_with(text);
  }

  void skip_blanks() {
    while (sees(" ") || sees("\t") || sees("\\\n")) at_ += sees("\\\n") ? 2 : 1;
    if (sees("#")) at_ = std::min(text_.find('\n', at_), text_.size());
  }

  void skip_lines() {
    for (skip_blanks(); sees("\n"); skip_blanks()) {
      ++at_;
      for (const PendingDocument& document : std::exchange(pending_, {})) read_document(document);
    }
  }

  void read_document(const PendingDocument& document) {
    while (at_ < text_.size()) {
      const size_t end = std::min(text_.find('\n', at_), text_.size());
      const std::string_view row = text_.substr(at_, end - at_);
      at_ = std::min(end + 1, text_.size());
      if (row.substr(std::min(row.find_first_not_of('\t'), row.size())) == document.delimiter)
        return;
      document.input->text.append(row).append("\n");
    }
  }

  bool take(std::string_view symbol) {
    skip_blanks();
    if (!sees(symbol)) return false;
    at_ += symbol.size();
    return true;
  }

  bool sees_keyword(std::string_view keyword) {
    skip_blanks();
    const size_t end = at_ + keyword.size();
    return sees(keyword) && (end == text_.size() || absl::StrContains(word_ends, text_[end]));
  }

  bool take_keyword(std::string_view keyword) { return sees_keyword(keyword) && take(keyword); }

  void expect(std::string_view keyword, const Node& opened) {
    skip_lines();
    if (keyword == ")" ? take(keyword) : take_keyword(keyword)) return;
    fail(fmt::format("`{}` is missing for the command of line {}", keyword, opened.line));
  }

  void pass_unit() {
    const size_t end = skip_unit(text_, at_);
    if (end == npos) {
      fail(
          fmt::format("`{}` is never closed, or nested over {} deep", rest_of_line(), max_nesting));
    }
    at_ = end;
  }

  // Empty if no word is next.
  std::string word() {
    skip_blanks();
    const size_t start = at_;
    while (at_ < text_.size()) {
      const char c = text_[at_];
      if (sees("<(") || sees(">(")) {
        ++at_;
      } else if (absl::StrContains(word_ends, c)) {
        // An array's items, or an extended pattern.
        if (c != '(' || at_ == start || !absl::StrContains("=@!+*?", text_[at_ - 1])) break;
      }
      pass_unit();
    }
    return std::string(text_.substr(start, at_ - start));
  }

  bool redirection(Node& node) {
    skip_blanks();
    const size_t sign = std::min(text_.find_first_not_of("0123456789", at_), text_.size());
    const std::string_view rest = text_.substr(sign);
    if (rest.starts_with("<(") || rest.starts_with(">(")) return false;
    for (const std::string_view op :
         {"<<<", "<<-", "<<", "&>>", "&>", ">>", ">&", ">|", "<&", "<>", ">", "<"}) {
      if (!rest.starts_with(op)) continue;
      node.redirected = node.redirected || (absl::StrContains(op, '>') && !sees("2"));
      at_ = sign + op.size();
      std::string target = word();
      if (op == "<<<") {
        node.input = std::make_shared<HereDocument>(HereDocument{HereDocument::Form::word, target});
      } else if (op.starts_with("<<")) {
        const bool quoted =
            std::erase_if(target, [](char c) { return c == '\'' || c == '"' || c == '\\'; }) > 0;
        node.input = std::make_shared<HereDocument>(HereDocument{
            quoted ? HereDocument::Form::quoted_document : HereDocument::Form::document});
        pending_.push_back({target, node.input});
      }
      return true;
    }
    return false;
  }

  bool at_list_end() {
    if (at_ == text_.size() || sees(")") || sees(";;") || sees(";&")) return true;
    constexpr std::string_view closers[] = {"then", "elif", "else", "fi",
                                            "do",   "done", "esac", "}"};
    return std::ranges::any_of(closers, [&](auto keyword) { return sees_keyword(keyword); });
  }

  Node list() {
    Node node{Kind::list, line()};
    for (skip_lines(); !at_list_end(); skip_lines()) {
      node.children.push_back(chain());
      skip_blanks();
      if (!sees(";;") && !sees(";&") && !take(";")) take("&");
    }
    return node;
  }

  static Node unwrapped(Node node) {
    if (node.children.size() == 1) return std::move(node.children[0]);
    return node;
  }

  Node chain() {
    Node node{Kind::chain, line()};
    node.children.push_back(pipeline());
    while (take("&&") || take("||")) {
      node.words.emplace_back(text_.substr(at_ - 2, 2));
      skip_lines();
      node.children.push_back(pipeline());
    }
    return unwrapped(std::move(node));
  }

  Node pipeline() {
    const bool negated = take_keyword("!");
    Node node{Kind::pipeline, line()};
    node.children.push_back(command());
    for (skip_blanks(); !sees("||") && (take("|&") || take("|")); skip_blanks()) {
      skip_lines();
      node.children.push_back(command());
    }
    if (!negated) return unwrapped(std::move(node));
    Node negation{Kind::negation, node.line};
    negation.children.push_back(unwrapped(std::move(node)));
    return negation;
  }

  void condition(Node& node) {
    node.kind = Kind::condition;
    for (bool more = true; more; more = take_keyword("elif")) {
      node.children.push_back(list());
      expect("then", node);
      node.children.push_back(list());
    }
    if (take_keyword("else")) node.children.push_back(list());
    expect("fi", node);
  }

  void loop_body(Node& node) {
    take(";");
    expect("do", node);
    node.children.push_back(list());
    expect("done", node);
  }

  std::string double_parentheses() {
    const size_t start = at_;
    pass_unit();
    return std::string(text_.substr(start + 2, at_ - start - 4));
  }

  void for_loop(Node& node) {
    skip_blanks();
    if (sees("((")) {
      node.kind = Kind::for_count;
      node.words = std::vector<std::string>(absl::StrSplit(double_parentheses(), ';'));
      node.words.resize(3);
    } else {
      node.kind = Kind::for_each;
      node.words.push_back(word());
      if (!take_keyword("in")) node.words.emplace_back("\"$@\"");
      for (std::string item = word(); !item.empty(); item = word()) node.words.push_back(item);
    }
    loop_body(node);
  }

  void choice(Node& node) {
    node.kind = Kind::choice;
    node.words.push_back(word());
    expect("in", node);
    for (skip_lines(); at_ < text_.size() && !sees_keyword("esac"); skip_lines()) {
      take("(");
      std::vector<std::string> patterns{word()};
      while (take("|")) patterns.push_back(word());
      expect(")", node);
      node.children.push_back(list());
      node.children.back().words = std::move(patterns);
      if (!take(";;&") && !take(";;") && !take(";&")) break;
    }
    expect("esac", node);
  }

  void test(Node& node) {
    node.kind = Kind::test;
    for (skip_lines(); at_ < text_.size() && !sees_keyword("]]"); skip_lines()) {
      const size_t start = at_;
      if (!node.words.empty() && node.words.back() == "=~") {
        while (at_ < text_.size() && !sees(" ") && !sees("\n")) pass_unit();
      } else if (!take("&&") && !take("||") && word().empty()) {
        ++at_;
      }
      node.words.emplace_back(text_.substr(start, at_ - start));
    }
    expect("]]", node);
  }

  void function_body(Node& node) {
    node.kind = Kind::function;
    if (take("(")) expect(")", node);
    skip_lines();
    node.body = std::make_shared<Node>(command());
  }

  void simple(Node& node) {
    const size_t start = at_;
    while (true) {
      if (redirection(node)) continue;
      std::string next = word();
      if (next.empty()) break;
      node.words.push_back(std::move(next));
    }
    if (node.words.size() == 1 && sees("(")) {
      function_body(node);
    } else if (at_ == start || sees("(")) {
      unexpected();
    }
  }

  Node command() {
    skip_blanks();
    if (++depth_ > max_nesting) fail(fmt::format("commands are nested over {} deep", max_nesting));
    Node node{Kind::simple, line()};
    if (take_keyword("if")) {
      condition(node);
    } else if (const bool until = take_keyword("until"); until || take_keyword("while")) {
      node = {Kind::loop, node.line, {until ? "until" : "while"}};
      node.children.push_back(list());
      loop_body(node);
    } else if (take_keyword("for")) {
      for_loop(node);
    } else if (take_keyword("case")) {
      choice(node);
    } else if (take_keyword("[[")) {
      test(node);
    } else if (take_keyword("function")) {
      node.words.push_back(word());
      function_body(node);
    } else if (sees("((") && text_.substr(0, skip_unit(text_, at_)).ends_with("))")) {
      node = {Kind::arithmetic, node.line, {double_parentheses()}};
    } else if (const bool braces = take_keyword("{"); braces || take("(")) {
      node.kind = braces ? Kind::list : Kind::subshell;
      node.children.push_back(list());
      expect(braces ? "}" : ")", node);
    } else {
      simple(node);
    }
    while (redirection(node)) {
    }
    --depth_;
    return node;
  }

  std::string_view text_;
  size_t at_ = 0;
  size_t counted_ = 0;  // line_ is the line of this offset
  int line_;
  int depth_ = 0;
  std::vector<PendingDocument> pending_;
};

}  // namespace

Node parse(std::string_view text, int first_line) { return Parser(text, first_line).script(); }

}  // namespace rankscope::check::shell
