// Plain data from JSON or from a pickle: numbers, text, lists and dictionaries.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::imports {

struct Plain {
  enum class Type { none, integer, real, text, list, dictionary };

  Type type = Type::none;
  int64_t number = 0;  // also a bool
  double real = 0;
  std::string text;
  // A dictionary's keys and values alternate. A pickle can share items, and even make loops.
  std::vector<const Plain*> items;

  // These give a `none` for what is not there.
  [[nodiscard]] const Plain& operator[](std::string_view key) const;
  [[nodiscard]] const Plain& item(size_t index) const;
  // Also of digits in text, as JSON dumps write some numbers.
  [[nodiscard]] std::optional<int64_t> integer() const;
};

class PlainDocument {
 public:
  static constexpr size_t most_values = size_t{1} << 23;

  // Never runs or looks up code. Throws NamesCode for a pickle that would, and otherwise
  // std::invalid_argument with what is wrong.
  explicit PlainDocument(const std::string& bytes);

  [[nodiscard]] const Plain& root() const { return *root_; }
  Plain& add(Plain::Type type);

 private:
  std::deque<Plain> values_;
  const Plain* root_ = nullptr;
};

struct NamesCode : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Of protocol 2 to 5.
bool starts_pickle(std::string_view bytes);
const Plain& read_pickle(std::string_view bytes, PlainDocument& document);

}  // namespace rankscope::imports
