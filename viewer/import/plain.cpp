#include "viewer/import/plain.h"

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace rankscope::imports {
namespace {

// Records have a few dozen fields. The bound keeps a shared giant from costing quadratic time.
constexpr size_t most_searched = 256;

const Plain nothing;

const Plain& add_text(std::string_view text, PlainDocument& document) {
  Plain& plain = document.add(Plain::Type::text);
  plain.text = text;
  return plain;
}

// The parser has limited the depth.
const Plain& convert(simdjson::dom::element element, PlainDocument& document) {
  std::string_view text;
  if (element.get(text) == simdjson::SUCCESS) return add_text(text, document);
  Plain& plain = document.add(Plain::Type::none);
  simdjson::dom::array array;
  simdjson::dom::object object;
  bool flag = false;
  if (element.get(array) == simdjson::SUCCESS) {
    plain.type = Plain::Type::list;
    for (const auto item : array) plain.items.push_back(&convert(item, document));
  } else if (element.get(object) == simdjson::SUCCESS) {
    plain.type = Plain::Type::dictionary;
    for (const auto field : object) {
      plain.items.push_back(&add_text(field.key, document));
      plain.items.push_back(&convert(field.value, document));
    }
  } else if (element.get(flag) == simdjson::SUCCESS) {
    plain = {.type = Plain::Type::integer, .number = flag ? 1 : 0};
  } else if (element.get(plain.number) == simdjson::SUCCESS) {
    plain.type = Plain::Type::integer;
  } else if (element.get(plain.real) == simdjson::SUCCESS) {
    plain.type = Plain::Type::real;
  }
  return plain;
}

}  // namespace

const Plain& Plain::operator[](std::string_view key) const {
  if (type != Type::dictionary) return nothing;
  for (size_t i = 0; i + 1 < std::min(items.size(), most_searched); i += 2) {
    if (items[i]->text == key) return *items[i + 1];
  }
  return nothing;
}

const Plain& Plain::item(size_t index) const {
  return index < items.size() ? *items[index] : nothing;
}

std::optional<int64_t> Plain::integer() const {
  if (type == Type::integer) return number;
  if (type == Type::real && std::abs(real) < 0x1p63) return static_cast<int64_t>(real);
  int64_t parsed = 0;
  const char* end = text.data() + std::min<size_t>(text.size(), 20);
  if (std::from_chars(text.data(), end, parsed).ec != std::errc()) return std::nullopt;
  return parsed;
}

PlainDocument::PlainDocument(const std::string& bytes) {
  if (starts_pickle(bytes)) {
    root_ = &read_pickle(bytes, *this);
    return;
  }
  simdjson::dom::parser parser;
  simdjson::dom::element element;
  if (parser.parse(bytes).get(element) != simdjson::SUCCESS)
    throw std::invalid_argument(bytes.empty() ? "it is empty" : "it is no pickle or valid JSON");
  root_ = &convert(element, *this);
}

Plain& PlainDocument::add(Plain::Type type) {
  if (values_.size() == most_values)
    throw std::invalid_argument("it holds more than the limit of 8,388,608 values");
  return values_.emplace_back(Plain{.type = type});
}

}  // namespace rankscope::imports
