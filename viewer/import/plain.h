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
  // What a place in `items` may take, while the vector grows.
  static constexpr size_t link_bytes = 3 * sizeof(void*);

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

// The file names code, or is beyond a limit. Unlike a damaged one, it must not be passed over: its
// rank would be blamed for leaving no dump.
struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class PlainDocument {
 public:
  // Never runs or looks up code. Throws Refused, or std::invalid_argument with what is wrong.
  explicit PlainDocument(const std::string& bytes);

  [[nodiscard]] const Plain& root() const { return *root_; }
  Plain& add(Plain::Type type, std::string_view text = {});
  // Counts memory that reading is about to take towards the limit.
  void charge(size_t bytes);

 private:
  std::deque<Plain> values_;
  const Plain* root_ = nullptr;
  size_t charged_ = 0;
};

// Of protocol 2 to 5.
bool starts_pickle(std::string_view bytes);
const Plain& read_pickle(std::string_view bytes, PlainDocument& document);

}  // namespace rankscope::imports
