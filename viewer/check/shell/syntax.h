// Bash's grammar. Words stay as they were written; expansion.h gives them their values.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::check::shell {

inline constexpr int max_nesting = 100;

class SyntaxError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A here-document or here-string.
struct HereDocument {
  enum class Form : uint8_t { document, quoted_document, word };
  Form form = Form::document;
  std::string text;
};

struct Node {
  enum class Kind : uint8_t {
    simple,      // words
    list,        // children
    chain,       // children, with && or || between them in words
    negation,    // one child
    pipeline,    // children
    subshell,    // one child
    condition,   // condition and body, as often as there are, then the else part if any
    loop,        // condition and body; words holds "while" or "until"
    for_each,    // the body; words holds the variable, then the items
    for_count,   // the body; words holds the three expressions
    choice,      // words holds the subject; each child is a list, with its patterns in words
    function,    // `body`; words holds the name
    arithmetic,  // words holds the expression
    test,        // the words between [[ and ]]
  };
  Kind kind = Kind::list;
  int line = 0;
  std::vector<std::string> words;
  std::vector<Node> children;
  std::shared_ptr<const Node> body;  // it outlives the text that defines it
  std::shared_ptr<HereDocument> input;
  bool redirected = false;  // its output goes to a file
};

// Throws SyntaxError, whose message starts with the line.
Node parse(std::string_view text, int first_line = 1);

// The words between an array's parentheses.
std::vector<std::string> array_words(std::string_view text);

// The offset after the quotation, escape or substitution at `at`, or else after that character.
// npos if it is never closed.
size_t skip_unit(std::string_view text, size_t at, int depth = 0);

// The length of the variable's name that `text` starts with.
size_t name_length(std::string_view text);

// The offset of the = in NAME=, NAME+= or NAME[INDEX]=; or 0 if `word` is no assignment.
size_t assignment_sign(std::string_view word);

}  // namespace rankscope::check::shell
