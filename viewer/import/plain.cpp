#include "viewer/import/plain.h"

#include <simdjson.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace rankscope::imports {
namespace {

// Records have a few dozen fields.
// Without the bound, one huge shared dictionary costs quadratic time.
constexpr size_t most_searched = 256;

constexpr size_t most_memory = size_t{512} << 20;

const Plain nothing;

// The parser has limited the depth.
const Plain& convert(simdjson::dom::element element, PlainDocument& document) {
  std::string_view text;
  if (element.get(text) == simdjson::SUCCESS) return document.add(Plain::Type::text, text);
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
      plain.items.push_back(&document.add(Plain::Type::text, field.key));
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
  // The parser takes its memory before any value can be counted.
  constexpr size_t parser_bytes_a_value = 32;
  charge(parser_bytes_a_value * std::ranges::count(bytes, ','));
  simdjson::dom::parser parser;
  simdjson::dom::element element;
  const simdjson::error_code error = parser.parse(bytes).get(element);
  if (error == simdjson::DEPTH_ERROR)
    throw Refused("it is nested deeper than the limit of 1,024 levels");
  if (error == simdjson::MEMALLOC) throw Refused("there is not enough memory to read it");
  if (error != simdjson::SUCCESS)
    throw std::invalid_argument(bytes.empty() ? "it is empty" : "it is no pickle or valid JSON");
  root_ = &convert(element, *this);
}

Plain& PlainDocument::add(Plain::Type type, std::string_view text) {
  charge(sizeof(Plain) + Plain::link_bytes + text.size());
  return values_.emplace_back(Plain{.type = type, .text = std::string(text)});
}

void PlainDocument::charge(size_t bytes) {
  charged_ += bytes;
  if (charged_ > most_memory) throw Refused("its values take more than the limit of 512 MiB");
}

}  // namespace rankscope::imports
