#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>

#include "formats/base/terminal.h"
#include "formats/base/text_file.h"
#include "formats/checkpoint/folder.h"
#include "formats/checkpoint/weights.h"

namespace rankscope::checkpoint {
namespace {

namespace fs = std::filesystem;
using text::refuse;

constexpr const char* shard_index_file = "model.safetensors.index.json";
constexpr size_t max_index_mebibytes = 32;

// A broken link counts, so that opening it says what is wrong.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

std::vector<SafetensorsReader> open_listed_shards(const fs::path& index) {
  const std::string json = text::read_text(index, max_index_mebibytes);
  simdjson::dom::parser parser;
  simdjson::dom::object weight_map;
  if (const auto error = parser.parse(json.data(), json.size())["weight_map"].get(weight_map)) {
    refuse(index, fmt::format("cannot read its weight_map: {}", simdjson::error_message(error)));
  }
  std::vector<SafetensorsReader> shards;
  std::map<std::string_view, size_t> numbers;
  for (const auto [tensor, value] : weight_map) {
    std::string_view name;
    const bool is_string = value.get(name) == simdjson::SUCCESS;
    const fs::path relative(name);
    if (!is_string || relative.is_absolute() || std::ranges::count(relative, "..") > 0) {
      refuse(index,
             fmt::format("it puts {} in {}, which is no file of this folder",
                         text::excerpt(tensor, 120), text::excerpt(simdjson::minify(value))));
    }
    const auto [number, is_new] = numbers.emplace(name, shards.size());
    if (is_new) shards.emplace_back(index.parent_path() / relative);
    if (shards[number->second].find(tensor) == nullptr) {
      refuse(index, fmt::format("it puts {} in {}, which has no such tensor",
                                text::excerpt(tensor, 120), name));
    }
  }
  return shards;
}

}  // namespace

std::vector<SafetensorsReader> open_shards(const fs::path& folder) {
  if (is_present(folder / weights_file)) {
    std::vector<SafetensorsReader> shards;
    shards.emplace_back(folder / weights_file);
    return shards;
  }
  if (is_present(folder / shard_index_file)) return open_listed_shards(folder / shard_index_file);
  const bool pickled = is_present(folder / "pytorch_model.bin") ||
                       is_present(folder / "pytorch_model.bin.index.json");
  refuse(folder,
         fmt::format("it has neither {} nor {}; {}", weights_file, shard_index_file,
                     pickled ? "convert pytorch_model.bin with save_pretrained of transformers"
                             : "for random weights, give the path of its config.json"));
}

}  // namespace rankscope::checkpoint
