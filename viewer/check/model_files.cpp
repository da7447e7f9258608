#include "viewer/check/model_files.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <tuple>
#include <vector>

#include "formats/base/python_json.h"
#include "formats/base/terminal.h"
#include "formats/base/text_file.h"
#include "viewer/check/shell/variables.h"

namespace rankscope::check {
namespace {

namespace fs = std::filesystem;
namespace dom = simdjson::dom;

constexpr size_t most_mebibytes = 256;

// simdjson does not say where.
std::string where_it_breaks(const std::string& content) {
  try {
    const auto keep_nothing = [](auto&&...) { return false; };
    std::ignore = nlohmann::json::parse(content, keep_nothing);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    return ":" + text::excerpt(message.substr(message.find(']') + 1), 240);
  }
  return {};
}

dom::object parse_object(const fs::path& path, dom::parser& parser) {
  const std::string plain = text::quote_non_finite(text::read_text(path, most_mebibytes));
  dom::object root;
  const simdjson::error_code error = parser.parse(plain).get(root);
  if (error == simdjson::DEPTH_ERROR)
    text::refuse(path, "it is nested deeper than the limit of 1,024 levels");
  if (error == simdjson::MEMALLOC) text::refuse(path, "there is not enough memory to read it");
  if (error != simdjson::SUCCESS)
    text::refuse(path, "this is not a JSON object" + where_it_breaks(plain));
  return root;
}

// 8, 8.0 and "8" all count. Anything else is 0.
int64_t count_in(dom::object object, const char* key) {
  if (std::string_view text; object[key].get(text) == simdjson::SUCCESS)
    return shell::to_integer(text).value_or(0);
  double number = 0;
  const bool fits =
      object[key].get(number) == simdjson::SUCCESS && number > 0 && number <= INT32_MAX;
  return fits && number == std::trunc(number) ? static_cast<int64_t>(number) : 0;
}

// A tokenizer's vocabulary maps tokens to ids, or lists them in the order of their ids.
int64_t size_of_vocabulary(dom::element vocabulary) {
  if (dom::array list; vocabulary.get(list) == simdjson::SUCCESS)
    return static_cast<int64_t>(list.size());
  int64_t size = 0;
  if (dom::object ids; vocabulary.get(ids) == simdjson::SUCCESS) {
    for (const dom::key_value_pair entry : ids) {
      if (int64_t id = 0; entry.value.get(id) == simdjson::SUCCESS && id < INT32_MAX)
        size = std::max(size, id + 1);
    }
  }
  return size;
}

// transformers keeps some added tokens only here.
int64_t size_with_added_tokens(const fs::path& settings) {
  std::error_code ignored;
  if (!fs::is_regular_file(settings, ignored)) return 0;
  dom::parser parser;
  int64_t size = 0;
  if (dom::object added;
      parse_object(settings, parser)["added_tokens_decoder"].get(added) == simdjson::SUCCESS) {
    for (const dom::key_value_pair entry : added) {
      if (const auto id = shell::to_integer(entry.key); id && *id < INT32_MAX)
        size = std::max(size, *id + 1);
    }
  }
  return size;
}

fs::path folder_from(const char* variable, const fs::path& otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? fs::path(value) : otherwise;
}

}  // namespace

ModelFile read_config(const fs::path& path) {
  constexpr std::pair<const char*, const char*> keys[] = {
      {"num-layers", "num_hidden_layers"},
      {"num-layers", "n_layer"},
      {"num-layers", "num_layers"},
      {"hidden-size", "hidden_size"},
      {"hidden-size", "n_embd"},
      {"ffn-hidden-size", "intermediate_size"},
      {"num-attention-heads", "num_attention_heads"},
      {"num-attention-heads", "n_head"},
      {"num-query-groups", "num_key_value_heads"},
      {"kv-channels", "head_dim"},
      {"num-experts", "num_experts"},
      {"num-experts", "num_local_experts"},
      {"num-experts", "n_routed_experts"},
      {"num-experts", "moe_num_experts"},
      {"moe-router-topk", "num_experts_per_tok"},
      {"moe-ffn-hidden-size", "moe_intermediate_size"},
      {"vocab-size", "vocab_size"}};
  dom::parser parser;
  const dom::object root = parse_object(path, parser);
  // A multimodal model keeps its language model one or two levels down.
  std::vector<dom::object> levels;
  for (const char* pointer :
       {"/thinker_config/text_config", "/text_config", "/llm_config", "/language_config"}) {
    if (dom::object inner; root.at_pointer(pointer).get(inner) == simdjson::SUCCESS)
      levels.push_back(inner);
  }
  levels.push_back(root);
  ModelFile model{path};
  for (const dom::object level : levels) {
    int64_t value = 0;
    for (const auto& [flag, key] : keys) {
      value = count_in(level, key);
      if (value > 0 && value <= INT32_MAX) model.sizes.try_emplace(flag, key, value);
    }
    model.latent_attention =
        model.latent_attention || level["kv_lora_rank"].get(value) == simdjson::SUCCESS;
  }
  if (model.sizes.empty())
    text::refuse(path,
                 "this is no model's config.json: it has neither vocab_size nor any other size");
  return model;
}

int64_t read_vocabulary_size(const fs::path& path) {
  dom::parser parser;
  const dom::object root = parse_object(path, parser);
  int64_t size = 0;
  if (dom::element vocabulary;
      root.at_pointer("/model/vocab").get(vocabulary) == simdjson::SUCCESS) {
    size = size_of_vocabulary(vocabulary);
  } else if (path.filename().native().find("vocab") != std::string::npos) {
    size = size_of_vocabulary(parser.doc.root());
  }
  if (size == 0) text::refuse(path, "this is no tokenizer.json or vocab.json: it lists no tokens");
  if (dom::array added; root["added_tokens"].get(added) == simdjson::SUCCESS) {
    for (const dom::element token : added) {
      if (int64_t id = 0; token["id"].get(id) == simdjson::SUCCESS && id < INT32_MAX)
        size = std::max(size, id + 1);
    }
  }
  return std::max(size, size_with_added_tokens(path.parent_path() / "tokenizer_config.json"));
}

std::optional<fs::path> find_model_file(const std::string& source, const char* name) {
  if (source.empty()) return {};
  std::error_code ignored;
  if (fs::is_regular_file(source, ignored)) {
    return source.ends_with(".json") || source.ends_with(".JSON") ? std::optional<fs::path>(source)
                                                                  : std::nullopt;
  }
  std::vector<fs::path> folders{source};
  if (const size_t slash = source.find('/'); slash > 0 && std::ranges::count(source, '/') == 1) {
    const fs::path cache = folder_from("HOME", "") / ".cache";
    const fs::path modelscope = folder_from("MODELSCOPE_CACHE", cache / "modelscope/hub");
    folders.push_back(modelscope / "models" / source);
    const fs::path snapshots =
        folder_from("HF_HUB_CACHE", folder_from("HF_HOME", cache / "huggingface") / "hub") /
        ("models--" + std::string(source).replace(slash, 1, "--")) / "snapshots";
    for (fs::directory_iterator entry(snapshots, ignored), end; entry != end;
         entry.increment(ignored)) {
      folders.push_back(entry->path());
    }
  }
  for (const fs::path& folder : folders) {
    if (fs::is_regular_file(folder / name, ignored)) return folder / name;
  }
  return {};
}

}  // namespace rankscope::check
