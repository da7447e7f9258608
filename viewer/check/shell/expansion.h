// Gives words their values: variables, arithmetic, substitutions, quotes and splitting.
#pragma once

#include <functional>

#include "viewer/check/shell/script.h"

namespace rankscope::check::shell {

class Expander {
 public:
  // `substitute` gives the output of the text between $( and ).
  Expander(const Environment& environment, Script& script,
           std::function<std::string(std::string_view)> substitute)
      : environment_(environment), script_(script), substitute_(std::move(substitute)) {}

  // As a command's argument, which may become any number of words.
  Words fields(std::string_view word);
  // As an assignment's value.
  std::string text(std::string_view word) { return joined(word, Quoting::none, false); }
  // With the quoted wildcards escaped, for fnmatch.
  std::string pattern(std::string_view word) { return joined(word, Quoting::none, true); }
  std::string document(std::string_view body) { return joined(body, Quoting::document, false); }
  std::string arithmetic(std::string_view expression);

  // Carries out NAME=VALUE, NAME+=VALUE, NAME[INDEX]=VALUE or NAME=(ITEMS).
  void assign(std::string_view word);
  void set(const std::string& name, std::string value) { variables[name] = {{std::move(value)}}; }

  // True for a value that is empty, or would be if the caller set nothing more. The second case is
  // an assumption, which is noted.
  bool is_empty(const std::string& value);
  // Of `name` or `name[index]`; a mark if it is not set.
  std::string value_of(std::string_view name);

  // Counts work towards a limit, so that no script can hang or exhaust memory. Throws InputError.
  void charge(size_t bytes);

  Variables variables;
  int64_t assumptions = 0;  // how often something was taken for not set

 private:
  class Builder;
  enum class Quoting : uint8_t { none, split, double_quotes, document };

  std::string joined(std::string_view word, Quoting quoting, bool escapes);
  void expand(std::string_view word, Quoting quoting, Builder& out);
  size_t dollar(std::string_view word, size_t at, Quoting quoting, Builder& out);
  void parameter(std::string_view inside, Quoting quoting, Builder& out);
  bool use_default(const std::string& name, const Words& values, std::string_view operation,
                   Quoting quoting, Builder& out);
  Words values_of(const std::string& name, std::string_view index);
  Words slice(Words values, std::string_view range, bool is_list, bool is_arguments);
  std::string edit(const std::string& value, std::string_view operation);
  const Variable* find(const std::string& name);
  void set_item(const std::string& name, std::string_view index, const std::string& value);

  const Environment& environment_;
  Script& script_;
  std::function<std::string(std::string_view)> substitute_;
  size_t work_ = 0;
  int depth_ = 0;
};

// A name may have a subscript, as in SIZES[2].
struct ArithmeticScope {
  std::function<std::string(const std::string& name)> read;
  std::function<void(const std::string& name, const std::string& value)> write;
};

// The value of what stands in $(( )), in decimal. It is a mark if it depends on an unknown value,
// divides by zero or is not an expression.
std::string calculate(std::string_view expression, const ArithmeticScope& scope);

// Whether a shell pattern matches all of `text`.
bool matches(const std::string& pattern, const std::string& text);

// As #, ##, % and %% do in ${NAME...}.
std::string trim(const std::string& value, const std::string& pattern, bool from_end, bool longest);

// As / does. `mode` is '/' for every match, '#' or '%' for one at an end, and 0 for the first.
std::string replace(const std::string& value, const std::string& pattern, const std::string& with,
                    char mode);

// The words of {1..4} or {a,b}, with what stands around them; otherwise just `word`.
Words expand_braces(std::string_view word);

}  // namespace rankscope::check::shell
