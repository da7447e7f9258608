#include "viewer/gui/data/settings.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "viewer/gui/data/replace_file.h"

namespace rankscope::gui {
namespace {

using nlohmann::json;

constexpr size_t most_recent = 10;
constexpr uintmax_t most_bytes = 1 << 16;

template <typename Number>
void read_number(const json& from, const char* key, Number& number, double least, double most) {
  if (from.contains(key) && from[key].is_number())
    number = static_cast<Number>(std::clamp(from[key].get<double>(), least, most));
}

std::optional<Request> read_request(const json& from) {
  try {
    Request request{.a = from.at("a").get<std::string>(),
                    .b = from.value("b", ""),
                    .exact = from.value("exact", false)};
    if (from.contains("ranks")) request.ranks = from["ranks"].get<std::pair<int64_t, int64_t>>();
    return request;
  } catch (const json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

void Settings::remember(const Request& request) {
  std::erase(recent, request);
  recent.insert(recent.begin(), request);
  recent.resize(std::min(recent.size(), most_recent));
}

std::filesystem::path settings_file() {
  const char* folder = std::getenv("XDG_CONFIG_HOME");
  if (folder != nullptr && folder[0] == '/')
    return std::filesystem::path(folder) / "rankscope/viewer.json";
  const char* home = std::getenv("HOME");
  return home == nullptr ? "" : std::filesystem::path(home) / ".config/rankscope/viewer.json";
}

Settings read_settings(const std::filesystem::path& file) {
  Settings settings;
  std::error_code error;
  if (std::filesystem::file_size(file, error) > most_bytes || error) return settings;
  const json saved = json::parse(std::ifstream(file), nullptr, false);
  if (!saved.is_object()) return settings;
  read_number(saved, "width", settings.width, 640, 8192);
  read_number(saved, "height", settings.height, 400, 8192);
  read_number(saved, "left_split", settings.left_split, least_split, 1 - least_split);
  read_number(saved, "findings_split", settings.findings_split, least_split, 1 - least_split);
  read_number(saved, "timeline_split", settings.timeline_split, least_split, 1 - least_split);
  read_number(saved, "zoom", settings.zoom, least_zoom, most_zoom);
  settings.dark = !saved.contains("theme") || saved["theme"] != "light";
  if (!saved.contains("recent")) return settings;
  for (const json& entry : saved["recent"]) {
    if (auto request = read_request(entry); request && settings.recent.size() < most_recent)
      settings.recent.push_back(std::move(*request));
  }
  return settings;
}

void write_settings(const std::filesystem::path& file, const Settings& settings) {
  if (file.empty()) return;
  json recent = json::array();
  for (const Request& request : settings.recent) {
    json& entry = recent.emplace_back(json{{"a", request.a.string()}});
    if (!request.b.empty()) entry["b"] = request.b.string();
    if (request.ranks) entry["ranks"] = *request.ranks;
    if (request.exact) entry["exact"] = true;
  }
  const json saved = {{"width", settings.width},
                      {"height", settings.height},
                      {"left_split", settings.left_split},
                      {"findings_split", settings.findings_split},
                      {"timeline_split", settings.timeline_split},
                      {"zoom", settings.zoom},
                      {"theme", settings.dark ? "dark" : "light"},
                      {"recent", recent}};
  std::error_code ignored;
  std::filesystem::create_directories(file.parent_path(), ignored);
  replace_file(file, saved.dump(2, ' ', false, json::error_handler_t::replace) + "\n");
}

}  // namespace rankscope::gui
