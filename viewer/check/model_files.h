// The sizes in a Hugging Face config.json or tokenizer, of any family.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace rankscope::check {

struct ModelFile {
  std::filesystem::path path;
  // Each under the name of its Megatron flag, such as "num-layers", with its own key.
  std::map<std::string, std::pair<std::string, int64_t>> sizes;
  bool latent_attention = false;
};

// Both throw InputError.
ModelFile read_config(const std::filesystem::path& path);
// One more than the largest id in a tokenizer.json or vocab.json, added tokens included.
int64_t read_vocabulary_size(const std::filesystem::path& path);

// `source` itself if it is a JSON file; else the file `name` in that folder, or in the cached
// download of the model of that name.
std::optional<std::filesystem::path> find_model_file(const std::string& source, const char* name);

}  // namespace rankscope::check
