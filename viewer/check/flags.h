// A training command's flags, whichever framework spells them.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "viewer/check/shell/variables.h"

namespace rankscope::check {

using shell::Words;
using Names = std::set<std::string>;

// A count, with the words that name it in a message.
struct Size {
  std::optional<int64_t> value;
  std::string label;  // such as "--num-layers 32"
  Names needs;        // what would tell the value; empty too if it is simply not given

  [[nodiscard]] bool above(int64_t limit) const { return value && *value > limit; }
  [[nodiscard]] bool absent() const { return !value && needs.empty(); }
};

Size operator*(const Size& a, const Size& b);

// Names are Megatron's long ones, without the leading dashes. A later flag replaces an earlier one.
class Flags {
 public:
  struct Flag {
    std::string spelling;  // as it was written
    Words values;
    Names depends_on;    // not empty if it may or may not be there
    bool typed = false;  // on check's own command line
    bool is_default = false;
  };

  void add(const Words& words, bool typed);
  void set_default(const std::string& name, const std::string& value);

  [[nodiscard]] const Flag* find(std::string_view name) const;
  // Certainly there, and not by default.
  [[nodiscard]] bool has(std::string_view name) const;
  [[nodiscard]] bool has_any(std::initializer_list<std::string_view> names) const;
  [[nodiscard]] bool typed(std::string_view name) const;
  // For a switch, or a flag that takes true or false.
  [[nodiscard]] bool on(std::string_view name) const;
  // The first value; empty if there is none or it is unknown.
  [[nodiscard]] std::string text(std::string_view name) const;
  // What its presence or its first value depends on.
  [[nodiscard]] Names needs(std::string_view name) const;
  [[nodiscard]] std::string spelling(std::string_view name) const;

  [[nodiscard]] const std::map<std::string, Flag, std::less<>>& all() const { return flags_; }
  // Unknown words that stand where flags could.
  [[nodiscard]] const std::vector<shell::Unknown>& loose() const { return loose_; }

 private:
  std::map<std::string, Flag, std::less<>> flags_;
  std::vector<shell::Unknown> loose_;
  bool underscores_ = false;
};

// "--tp" and "--tensor_model_parallel_size=2" are both "tensor-model-parallel-size".
std::string flag_name(std::string_view word);

// "a, b and c".
std::string listed(const Names& names);

}  // namespace rankscope::check
