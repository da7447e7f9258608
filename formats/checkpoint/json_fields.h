#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace rankscope::checkpoint {

inline constexpr size_t max_settings_mebibytes = 1;

// A small JSON object whose keys are taken out as they are understood, so that none goes unnoticed.
// A null counts as missing. Anything wrong throws an InputError that names the file and the key.
class JsonFields {
 public:
  JsonFields(std::string_view json, const std::filesystem::path& source);

  // The value, or null.
  nlohmann::json take(const std::string& key);

  // Without a fallback, the key is required.
  int64_t take_integer(const std::string& key, int64_t lowest, int64_t highest,
                       std::optional<int64_t> fallback = {});
  double take_number(const std::string& key, double lowest, std::optional<double> fallback = {});
  bool take_flag(const std::string& key, bool fallback = false);
  std::string take_string(const std::string& key, const std::optional<std::string>& fallback = {});
  std::optional<JsonFields> take_object(const std::string& key);

  // What has not been taken.
  [[nodiscard]] const nlohmann::json& rest() const { return object_; }

  [[noreturn]] void fail(std::string_view problem) const;
  [[noreturn]] void fail(const std::string& key, const nlohmann::json& value,
                         std::string_view expected) const;

 private:
  JsonFields() = default;

  nlohmann::json object_;
  std::filesystem::path source_;
  std::string prefix_;  // of a nested object's keys
};

// A short form for messages.
std::string show(const nlohmann::json& value);

}  // namespace rankscope::checkpoint
