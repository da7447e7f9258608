#include "viewer/check/shell/expansion.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <algorithm>

#include "formats/base/input_error.h"
#include "viewer/check/shell/syntax.h"

namespace rankscope::check::shell {
namespace {

constexpr size_t npos = std::string_view::npos;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
// Endless loops would otherwise take nearly all of the fuzzer's time.
constexpr size_t most_work = size_t{1} << 20;
#else
constexpr size_t most_work = size_t{256} << 20;
#endif
constexpr int64_t most_items = 100'000;

std::string not_set(const std::string& name) { return mark({{"$" + name}, true}); }

// Of a name, a number or a special parameter such as @.
size_t parameter_length(std::string_view text, bool braced) {
  if (const size_t length = name_length(text); length > 0 || text.empty()) return length;
  if (braced && absl::ascii_isdigit(text[0])) {
    return std::min(text.find_first_not_of("0123456789"), text.size());
  }
  return absl::StrContains("0123456789@*#?$!-", text[0]) ? 1 : 0;
}

size_t find_unquoted(std::string_view text, char wanted) {
  size_t at = 0;
  while (at < text.size() && text[at] != wanted) at = skip_unit(text, at);
  return std::min(at, text.size());
}

std::string_view after(std::string_view text, size_t at) {
  return text.substr(std::min(at + 1, text.size()));
}

std::string unescaped(std::string_view text) {
  std::string out;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool escape = text[at] == '\\' && at + 1 < text.size();
    const char c = text[escape ? ++at : at];
    out += escape && c == 'n' ? '\n' : escape && c == 't' ? '\t' : c;
  }
  return out;
}

}  // namespace

// Collects the words that one word becomes.
class Expander::Builder {
 public:
  Builder(Expander& expander, std::string separators, bool escapes = false)
      : expander_(expander), separators_(std::move(separators)), escapes_(escapes) {}

  void add(std::string_view text, Quoting quoting) {
    if (quoting == Quoting::double_quotes && text.empty()) open();
    if (!escapes_ && !text.empty() && (quoting != Quoting::split || separators_.empty())) {
      open();
      words.back() += text;
      return;
    }
    for (const char c : text) {
      if (quoting == Quoting::split && absl::StrContains(separators_, c)) {
        open_ = false;
        continue;
      }
      open();
      const bool wild = c == '*' || c == '?' || c == '[' || c == '\\';
      if (escapes_ && wild && quoting == Quoting::double_quotes) words.back() += '\\';
      words.back() += c;
    }
  }

  void end_word() { open_ = false; }

  Words words;

 private:
  void open() {
    if (open_) return;
    // A word is copied a few times on its way into a command.
    expander_.charge(4 * sizeof(std::string));
    words.emplace_back();
    open_ = true;
  }

  Expander& expander_;
  std::string separators_;
  bool escapes_;
  bool open_ = false;
};

void Expander::charge(size_t bytes) {
  work_ += bytes;
  if (work_ > most_work) {
    throw InputError("the script loops or grows beyond the limit; give its flags to check instead");
  }
}

Words Expander::fields(std::string_view word) {
  const auto separators = variables.find("IFS");
  Builder out(*this, separators == variables.end() || !is_known(join(separators->second.items))
                         ? " \t\n"
                         : join(separators->second.items));
  for (const std::string& one : expand_braces(word)) {
    expand(one, Quoting::none, out);
    out.end_word();
  }
  return std::move(out.words);
}

std::string Expander::joined(std::string_view word, Quoting quoting, bool escapes) {
  Builder out(*this, "", escapes);
  expand(word, quoting, out);
  return join(out.words);
}

std::string Expander::arithmetic(std::string_view expression) {
  // A subscript leads back here, with up to a whole expression's depth of stack in between.
  constexpr int levels = 10;
  depth_ += levels;
  std::string result = calculate(
      text(expression),
      {[&](const std::string& name) { return value_of(name); },
       [&](const std::string& name, const std::string& value) { assign(name + "=" + value); }});
  depth_ -= levels;
  return result;
}

void Expander::expand(std::string_view word, Quoting quoting, Builder& out) {
  if (++depth_ > max_nesting) throw InputError("the script's substitutions are nested too deep");
  charge(word.size() + 64);
  const bool bare = quoting == Quoting::none || quoting == Quoting::split;
  size_t at = 0;
  if (bare && word.starts_with("~/")) out.add(value_of("HOME"), Quoting::double_quotes);
  if (bare && word.starts_with("~/")) at = 1;
  while (at < word.size()) {
    const char c = word[at];
    if (c == '$' || c == '`') {
      at = dollar(word, at, quoting, out);
    } else if (c == '\\' && at + 1 < word.size()) {
      const char next = word[at + 1];
      const bool escapes = bare || next == '$' || next == '`' || next == '\\' ||
                           (next == '"' && quoting == Quoting::double_quotes);
      if (next != '\n')
        out.add(word.substr(escapes ? at + 1 : at, escapes ? 1 : 2), Quoting::double_quotes);
      at += 2;
    } else if ((c == '\'' && bare) || (c == '"' && quoting != Quoting::document)) {
      const size_t end = std::min(skip_unit(word, at), word.size() + 1);
      const std::string_view inside = word.substr(at + 1, end - at - 2);
      if (c == '"' && !inside.empty()) {
        expand(inside, Quoting::double_quotes, out);
      } else {
        out.add(inside, Quoting::double_quotes);
      }
      at = end;
    } else {
      out.add(word.substr(at++, 1), quoting);
    }
  }
  --depth_;
}

// Returns the offset after the substitution.
size_t Expander::dollar(std::string_view word, size_t at, Quoting quoting, Builder& out) {
  const std::string_view rest = word.substr(at);
  const Quoting result = quoting == Quoting::none ? Quoting::split : quoting;
  if (const size_t length = rest[0] == '$' ? parameter_length(rest.substr(1), false) : 0) {
    parameter(rest.substr(1, length), result, out);
    return at + 1 + length;
  }
  const bool escapes = rest.starts_with("$'");
  const size_t size = escapes && result != Quoting::split ? 1 : skip_unit(rest, 0);
  if (size == 1 || size == npos) {
    out.add(rest.substr(0, 1), quoting);
    return at + 1;
  }
  const size_t opening = rest[0] == '`' ? 1 : 2;
  const std::string_view inside = rest.substr(opening, size - opening - 1);
  if (escapes) {
    out.add(unescaped(inside), Quoting::double_quotes);
  } else if (rest.starts_with("${")) {
    parameter(inside, result, out);
  } else if (rest.starts_with("$[") ||
             (rest.starts_with("$((") && skip_unit(inside, 0) == inside.size())) {
    out.add(arithmetic(inside), result);
  } else {
    out.add(substitute_(inside), result);
  }
  return at + size;
}

const Variable* Expander::find(const std::string& name) {
  if (const auto own = variables.find(name); own != variables.end()) return &own->second;
  const auto inherited = environment_.find(name);
  if (inherited == environment_.end()) return nullptr;
  script_.from_environment.insert(name);
  return &(variables[name] = {{without_marks(inherited->second)}});
}

Words Expander::values_of(const std::string& name, std::string_view index) {
  const bool all = index == "@" || index == "*";
  if (name == "#") {
    if (variables["@"].items.empty()) ++assumptions;
    return {std::to_string(variables["@"].items.size())};
  }
  if (name == "?" || name == "$" || name == "!" || name == "-") return {mark({{"$" + name}})};
  if (const auto position = to_integer(name); position > 0) {
    const Words& arguments = variables["@"].items;
    return {*position <= std::ssize(arguments) ? arguments[*position - 1] : not_set(name)};
  }
  const Variable* found = find(name == "*" ? "@" : name);
  if (found == nullptr) return {not_set(name)};
  for (const std::string& item : found->items) charge(item.size() + sizeof(std::string));
  if (all) return found->items;
  // The subscript may change the variables.
  const Variable variable = *found;
  const std::string key = index.empty()          ? "0"
                          : variable.associative ? text(index)
                                                 : arithmetic(index);
  if (!is_known(key)) return {derived_from(key)};
  const int64_t size = std::ssize(variable.items);
  if (size == 1 && is_only_marks(variable.items[0]) && !variable.associative) return variable.items;
  int64_t at = variable.associative ? std::ranges::find(variable.keys, key) - variable.keys.begin()
                                    : to_integer(key).value_or(size);
  if (at < 0) at += size;
  return {at >= 0 && at < size ? variable.items[at] : ""};
}

std::string Expander::value_of(std::string_view name) {
  const size_t bracket = std::min(name.find('['), name.size());
  const std::string_view index = after(name, bracket);
  return join(values_of(std::string(name.substr(0, bracket)), index.substr(0, index.rfind(']'))));
}

bool Expander::is_empty(const std::string& value) {
  Unknown unknown = unknown_in(value);
  if (!is_only_marks(value) || !unknown.unset) return value.empty();
  script_.taken_as_unset.merge(unknown.names);
  ++assumptions;
  return true;
}

// Handles -, =, + and ?, with or without a colon. Returns false to ask for the value itself.
bool Expander::use_default(const std::string& name, const Words& values, std::string_view operation,
                           Quoting quoting, Builder& out) {
  const bool colon = operation.starts_with(':');
  const char sign = operation[colon ? 1 : 0];
  const std::string_view other = operation.substr(colon ? 2 : 1);
  const std::string value = join(values);
  if (sign == '?') return false;
  const bool missing = (colon || !value.empty() || values.empty()) && is_empty(value);
  if (missing == (sign == '+')) return sign == '+';
  if (sign == '=') {
    set(name, text(other));
    out.add(value_of(name), quoting);
  } else {
    expand(other, quoting, out);
  }
  return true;
}

Words Expander::slice(Words values, std::string_view range, bool is_list, bool is_arguments) {
  const size_t colon = find_unquoted(range, ':');
  const std::string start = arithmetic(range.substr(0, colon));
  const std::string count = colon < range.size() ? arithmetic(after(range, colon)) : "1000000000";
  const std::string inputs = start + count + (is_list ? "" : values[0]);
  if (!is_known(inputs)) return {derived_from(inputs)};
  if (is_arguments) values.insert(values.begin(), value_of("0"));
  const int64_t size = is_list ? std::ssize(values) : std::ssize(values[0]);
  const auto within = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
  };
  const int64_t first = within(to_integer(start).value_or(0));
  const int64_t length = std::min(to_integer(count).value_or(0), size);
  const int64_t end = std::max(first, within(length < 0 ? length : first + length));
  if (is_list) return {values.begin() + first, values.begin() + end};
  return {values[0].substr(first, end - first)};
}

std::string Expander::edit(const std::string& value, std::string_view operation) {
  const char sign = operation[0];
  const bool doubled = operation.size() > 1 && operation[1] == sign;
  if (sign == '^' || sign == ',') {
    if (!is_known(value)) return derived_from(value);
    const std::string changed =
        sign == '^' ? absl::AsciiStrToUpper(value) : absl::AsciiStrToLower(value);
    return doubled ? changed : changed.substr(0, 1).append(after(value, 0));
  }
  if (sign != '#' && sign != '%' && sign != '/') return value;
  const bool anchored = operation.starts_with("/#") || operation.starts_with("/%");
  const std::string_view rest = operation.substr(doubled || anchored ? 2 : 1);
  const size_t slash = sign == '/' ? find_unquoted(rest, '/') : rest.size();
  const std::string wanted = pattern(rest.substr(0, slash));
  if (!is_known(value + wanted)) return derived_from(value + wanted);
  const bool searches = sign == '/' && absl::StrContains(wanted, '*');
  charge(value.size() * (wanted.size() + 1) *
         ((searches ? value.size() * value.size() : value.size()) / 16 + 1) / 16);
  if (sign != '/') return trim(value, wanted, sign == '%', doubled);
  const std::string with = text(after(rest, slash));
  charge(value.size() * with.size());
  return replace(value, wanted, with, doubled || anchored ? operation[1] : '\0');
}

void Expander::parameter(std::string_view inside, Quoting quoting, Builder& out) {
  const char prefix =
      inside.size() > 1 && (inside[0] == '#' || inside[0] == '!') ? inside[0] : '\0';
  if (prefix != '\0') inside.remove_prefix(1);
  std::string name(inside.substr(0, parameter_length(inside, true)));
  inside.remove_prefix(name.size());
  std::string index = name == "@" || name == "*" ? name : "";
  if (inside.starts_with('[')) {
    const size_t close = find_unquoted(inside, ']');
    index = inside.substr(1, close - 1);
    inside = after(inside, close);
  }
  const bool is_list = index == "@" || index == "*";
  Words values = values_of(name, index);
  const std::string whole = prefix == '\0' ? "" : join(values);
  if (prefix != '\0' && (is_list ? is_only_marks(whole) : !is_known(whole))) {
    values = {derived_from(whole)};
  } else if (prefix == '#') {
    values = {std::to_string(is_list ? values.size() : whole.size())};
  } else if (prefix == '!' && !is_list) {
    values = {value_of(whole)};
  } else if (prefix == '!') {
    const Variable& variable = variables[name];
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = i < variable.keys.size() ? variable.keys[i] : std::to_string(i);
    }
  }

  const std::string_view sign = inside.substr(inside.starts_with(':') ? 1 : 0, 1);
  if (sign == "-" || sign == "=" || sign == "+" || sign == "?") {
    if (use_default(name, values, inside, quoting, out)) {
      if (!is_list) out.add("", quoting);
      return;
    }
  } else if (inside.starts_with(':')) {
    values = slice(std::move(values), inside.substr(1), is_list, name == index);
  } else if (!inside.empty()) {
    for (std::string& value : values) value = edit(value, inside);
  }
  if (index == "*" && quoting != Quoting::split) {
    const auto separators = variables.find("IFS");
    values = {join(
        values, separators == variables.end() ? " " : join(separators->second.items).substr(0, 1))};
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (i > 0) out.end_word();
    charge(values[i].size());
    out.add(values[i], quoting);
  }
}

void Expander::set_item(const std::string& name, std::string_view index, const std::string& value) {
  const std::string key = variables[name].associative ? text(index) : arithmetic(index);
  Variable& variable = variables[name];
  auto at = to_integer(key);
  if (variable.associative) {
    at = std::ranges::find(variable.keys, key) - variable.keys.begin();
    if (*at == std::ssize(variable.keys)) variable.keys.push_back(key);
  }
  if (!at || *at < 0 || *at > most_items) {
    variable = {{mark({{"$" + name}})}};
    return;
  }
  charge(*at * sizeof(std::string));
  if (*at >= std::ssize(variable.items)) variable.items.resize(*at + 1);
  variable.items[*at] = value;
}

void Expander::assign(std::string_view word) {
  const size_t sign = assignment_sign(word);
  if (sign == 0) return;
  const std::string name(word.substr(0, name_length(word)));
  const bool appends = word[sign - 1] == '+';
  const std::string_view target = word.substr(0, appends ? sign - 1 : sign);
  const std::string_view source = word.substr(sign + 1);
  if (!source.starts_with('(') || !source.ends_with(')')) {
    std::string value = text(source);
    if (appends && find(name) != nullptr) value = value_of(target) + value;
    if (target == name) set(name, value);
    if (target != name)
      set_item(name, target.substr(name.size() + 1, target.size() - name.size() - 2), value);
    return;
  }
  Words items;
  std::vector<std::pair<std::string, std::string>> keyed;
  for (const std::string& item : array_words(source.substr(1, source.size() - 2))) {
    if (const size_t close = item.find("]="); item.starts_with('[') && close != npos) {
      keyed.emplace_back(item.substr(1, close - 1), text(item.substr(close + 2)));
    } else {
      std::ranges::move(fields(item), std::back_inserter(items));
    }
  }
  Variable& variable = variables[name];
  if (!appends) variable = {.associative = variable.associative};
  std::ranges::move(items, std::back_inserter(variable.items));
  for (const auto& [index, value] : keyed) set_item(name, index, value);
}

}  // namespace rankscope::check::shell
