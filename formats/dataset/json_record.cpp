#include "formats/dataset/json_record.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <string>

#include "formats/base/letters.h"
#include "formats/base/terminal.h"
#include "formats/dataset/readers.h"

namespace rankscope::dataset {
namespace {

namespace dom = simdjson::dom;
using text::letters_of;

enum Key : uint8_t { input_ids, labels, attention_mask, position_ids, text_key, key_count };
constexpr std::array<std::string_view, key_count> key_names = {
    "input_ids", "labels", "attention_mask", "position_ids", "text"};
using Fields = std::array<std::optional<dom::element>, key_count>;

// Other trainers act on these keys. Ignoring one would change what is trained on, so each is
// refused unless the record also has its replacement.
struct ForeignKey {
  std::string_view name;
  Key replacement;
};
constexpr ForeignKey foreign_keys[] = {
    {"label", labels},           {"loss_mask", labels},         {"completion_mask", labels},
    {"assistant_masks", labels}, {"seq_lengths", position_ids}, {"cu_seqlens", position_ids}};

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw JsonRecordError(fmt::format(format, std::forward<Args>(args)...));
}

std::string show(dom::element value) { return text::excerpt(simdjson::minify(value)); }

void check_other_key(std::string_view name, dom::element value, const Fields& fields) {
  if (!value.is_array()) return;
  const std::string letters = letters_of(name);
  for (const Key key : {input_ids, labels, attention_mask, position_ids}) {
    if (!fields[key] && letters == letters_of(key_names[key])) {
      fail(R"(the key "{}" must be spelt "{}")", text::excerpt(name), key_names[key]);
    }
  }
  for (const auto& [foreign, replacement] : foreign_keys) {
    if (name == foreign && !fields[replacement] && fields[input_ids]) {
      fail(R"("{}" is not supported; give "{}" instead)", name, key_names[replacement]);
    }
  }
}

Fields find_fields(dom::object object) {
  Fields fields;
  for (const auto [name, value] : object) {
    const auto* known = std::ranges::find(key_names, name);
    if (known == key_names.end() || value.is_null()) continue;
    auto& field = fields[known - key_names.begin()];
    if (field) fail(R"(the key "{}" appears twice)", name);
    field = value;
  }
  for (const auto [name, value] : object) {
    if (std::ranges::count(key_names, name) == 0) check_other_key(name, value, fields);
  }
  return fields;
}

std::optional<int64_t> whole_number(dom::element value, Key key) {
  if (int64_t number = 0; value.get(number) == simdjson::SUCCESS) return number;
  // pandas writes 5.0 once a column has held a missing value.
  if (double real = 0; value.get(real) == simdjson::SUCCESS) {
    if (std::abs(real) <= 0x1p53 && real == std::trunc(real)) return static_cast<int64_t>(real);
  }
  if (bool flag = false; key == attention_mask && value.get(flag) == simdjson::SUCCESS) return flag;
  return {};
}

void read_integers(const Fields& fields, Key key, std::vector<int64_t>& out) {
  out.clear();
  if (!fields[key]) return;
  dom::array array;
  if (fields[key]->get(array) != simdjson::SUCCESS) {
    fail(R"("{}" is {}, not a list of integers)", key_names[key], show(*fields[key]));
  }
  // A tokenizer that returns tensors wraps a single sample in a batch of one.
  if (dom::array inner; array.size() == 1 && (*array.begin()).get(inner) == simdjson::SUCCESS) {
    array = inner;
  }
  for (const dom::element value : array) {
    const auto number = whole_number(value, key);
    if (!number)
      fail("{}[{}] is {}, not a 64-bit integer", key_names[key], out.size(), show(value));
    out.push_back(*number);
  }
}

void read_text(dom::object object, const Fields& fields, std::vector<int64_t>& out) {
  if (!fields[text_key]) {
    std::string keys;
    for (const auto field : object) {
      keys += fmt::format(R"({}"{}"{})", keys.empty() ? "" : ", ", field.key,
                          field.value.is_null() ? " (null)" : "");
    }
    fail(R"(it has neither "input_ids" nor "text", but {}; tokenize the data first)",
         keys.empty() ? "no keys at all" : text::excerpt(keys, 120));
  }
  std::string_view content;
  if (fields[text_key]->get(content) != simdjson::SUCCESS) {
    fail(R"("text" is {}, not a string)", show(*fields[text_key]));
  }
  for (const Key key : {labels, attention_mask, position_ids}) {
    if (fields[key] && fields[key]->is_array()) {
      fail(R"(it has "{}" but no "input_ids")", key_names[key]);
    }
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(content.data());
  out.assign(bytes, bytes + content.size());
}

std::vector<Document> split_at_position_zero(const std::vector<Document>& documents,
                                             std::span<const int64_t> positions) {
  std::vector<Document> split;
  for (const Document& document : documents) {
    for (int64_t i = document.offset; i < document.offset + document.length; ++i) {
      if (i == document.offset || positions[i] == 0) split.push_back({i, 0});
      ++split.back().length;
    }
  }
  return split;
}

// simdjson names no place, so this looks for the mistakes that people make.
std::string explain_syntax_error(std::string_view json, simdjson::error_code error) {
  if (error == simdjson::DEPTH_ERROR) return "it is nested deeper than the limit of 1,024 levels";
  if (json.starts_with("{'")) {
    return "this is Python's notation, not JSON; write each line with json.dumps";
  }
  constexpr std::string_view separators = " \t\n,:[]{}";
  dom::parser word_parser;
  for (size_t at = json.find_first_not_of(separators); at < json.size();
       at = json.find_first_not_of(separators, at)) {
    if (json[at] == '"') {
      for (++at; at < json.size() && json[at] != '"'; ++at) at += json[at] == '\\' ? 1 : 0;
      ++at;
      continue;
    }
    const std::string_view word = json.substr(at, json.find_first_of(separators, at) - at);
    if (word_parser.parse(word.data(), word.size()).error() != simdjson::SUCCESS) {
      return fmt::format("`{}` is not a JSON value, or too large a number", text::excerpt(word));
    }
    at += word.size();
  }
  return fmt::format("invalid JSON in `{}`: {}", text::excerpt(json),
                     error == simdjson::TAPE_ERROR
                         ? "a comma, colon or bracket is missing or out of place"
                         : simdjson::error_message(error));
}

}  // namespace

void JsonRecordParser::parse(std::string_view json, JsonRecord& record) {
  dom::object object;
  if (const auto error = parser_.parse(json.data(), json.size()).get(object)) {
    throw JsonRecordError(explain_syntax_error(json, error));
  }
  Fields fields = find_fields(object);
  record.from_text = !fields[input_ids];
  if (record.from_text) {
    read_text(object, fields, record.tokens);
    fields = {};
  } else {
    read_integers(fields, input_ids, record.tokens);
  }

  const auto read_parallel = [&](Key key, std::vector<int64_t>& out) {
    read_integers(fields, key, out);
    if (fields[key] && out.size() != record.tokens.size()) {
      fail(R"("{}" has {} entries, but "input_ids" has {})", key_names[key], out.size(),
           record.tokens.size());
    }
    return !out.empty();
  };
  read_parallel(labels, record.labels);
  record.documents.clear();
  if (read_parallel(attention_mask, scratch_)) {
    record.documents = documents_of_mask(scratch_);
  } else if (!record.tokens.empty()) {
    record.documents.push_back({0, std::ssize(record.tokens)});
  }
  if (read_parallel(position_ids, scratch_)) {
    record.documents = split_at_position_zero(record.documents, scratch_);
  }
}

}  // namespace rankscope::dataset
