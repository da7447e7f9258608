#include "formats/checkpoint/json_fields.h"

#include <fmt/core.h>

#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "formats/base/letters.h"
#include "formats/base/mapped_file.h"
#include "formats/base/python_json.h"
#include "formats/base/terminal.h"

namespace rankscope::checkpoint {
namespace {

using nlohmann::json;
using text::letters_of;

constexpr int max_depth = 32;
constexpr int max_objects = 10000;

}  // namespace

std::string show(const json& value) {
  return text::excerpt(text::unquote_non_finite(value.dump()));
}

JsonFields::JsonFields(std::string_view text, const std::filesystem::path& source)
    : source_(source) {
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) fail("it is empty");
  std::vector<std::set<std::string>> keys;
  int objects = 0;
  const auto watch = [&](int depth, json::parse_event_t event, const json& value) {
    if (depth > max_depth) fail(fmt::format("it is nested over {} levels deep", max_depth));
    if (event == json::parse_event_t::object_start) {
      if (++objects > max_objects) fail(fmt::format("it has over {} objects", max_objects));
      keys.emplace_back();
    } else if (event == json::parse_event_t::object_end) {
      keys.pop_back();
    } else if (event == json::parse_event_t::key &&
               !keys.back().insert(value.get<std::string>()).second) {
      fail(fmt::format("the key {} appears twice", show(value)));
    }
    return true;
  };
  try {
    object_ = json::parse(text::quote_non_finite(text), watch);
  } catch (const json::exception& error) {
    const std::string_view message = error.what();
    fail("invalid JSON:" + text::excerpt(message.substr(message.find(']') + 1), 240));
  }
  if (!object_.is_object()) fail(fmt::format("expected a JSON object, not {}", show(object_)));
}

json JsonFields::take(const std::string& key) {
  if (const auto found = object_.find(key); found != object_.end()) {
    json value = std::move(*found);
    object_.erase(found);
    return value;
  }
  for (const auto& item : object_.items()) {
    if (letters_of(item.key()) != letters_of(key)) continue;
    fail(fmt::format(R"(the key {} must be spelt "{}")", show(item.key()), key));
  }
  return nullptr;
}

int64_t JsonFields::take_integer(const std::string& key, int64_t lowest, int64_t highest,
                                 std::optional<int64_t> fallback) {
  const json value = take(key);
  if (value.is_null() && fallback) return *fallback;
  if (value.is_number()) {
    const auto number = value.get<double>();
    if (number == std::trunc(number) && number >= static_cast<double>(lowest) &&
        number <= static_cast<double>(highest)) {
      return value.get<int64_t>();
    }
  }
  fail(key, value, fmt::format("an integer from {} to {}", lowest, highest));
}

double JsonFields::take_number(const std::string& key, double lowest,
                               std::optional<double> fallback) {
  const json value = take(key);
  if (value.is_null() && fallback) return *fallback;
  if (value.is_number() && value.get<double>() >= lowest) return value.get<double>();
  fail(key, value, fmt::format("a number of at least {}", lowest));
}

bool JsonFields::take_flag(const std::string& key, bool fallback) {
  const json value = take(key);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) fail(key, value, "true or false");
  return value.get<bool>();
}

std::string JsonFields::take_string(const std::string& key,
                                    const std::optional<std::string>& fallback) {
  const json value = take(key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_string()) fail(key, value, "a string");
  return value.get<std::string>();
}

std::optional<JsonFields> JsonFields::take_object(const std::string& key) {
  JsonFields nested;
  nested.object_ = take(key);
  if (nested.object_.empty()) return {};
  if (!nested.object_.is_object()) fail(key, nested.object_, "an object");
  nested.source_ = source_;
  nested.prefix_ = prefix_ + key + ".";
  return nested;
}

void JsonFields::fail(std::string_view problem) const { text::refuse(source_, problem); }

void JsonFields::fail(const std::string& key, const json& value, std::string_view expected) const {
  fail(fmt::format("{}{} is {}, but must be {}", prefix_, key,
                   value.is_null() ? "missing" : show(value), expected));
}

}  // namespace rankscope::checkpoint
