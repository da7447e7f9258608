#include "formats/checkpoint/weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <charconv>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "formats/base/mapped_file.h"
#include "formats/base/terminal.h"
#include "formats/checkpoint/folder.h"

namespace rankscope::checkpoint {
namespace {

namespace fs = std::filesystem;
using text::refuse;

constexpr const char* embedding_name = "model.embed_tokens.weight";
constexpr const char* head_name = "lm_head.weight";
constexpr std::string_view layer_prefix = "model.layers.";

void add_linear(std::vector<TensorSpec>& list, const std::string& name, int64_t outputs,
                int64_t inputs, bool bias) {
  list.push_back({name + ".weight", {outputs, inputs}});
  if (bias) list.push_back({name + ".bias", {outputs}});
}

void add_mlp(std::vector<TensorSpec>& list, const std::string& prefix, int64_t hidden, int64_t ffn,
             bool bias) {
  add_linear(list, prefix + "gate_proj", ffn, hidden, bias);
  add_linear(list, prefix + "up_proj", ffn, hidden, bias);
  add_linear(list, prefix + "down_proj", hidden, ffn, bias);
}

void add_layer(std::vector<TensorSpec>& list, const ModelConfig& config, int64_t layer) {
  const std::string prefix = fmt::format("{}{}.", layer_prefix, layer);
  const int64_t hidden = config.hidden_size;
  const int64_t queries = config.num_heads * config.head_dim;
  const int64_t keys = config.num_query_groups * config.head_dim;
  list.push_back({prefix + "input_layernorm.weight", {hidden}});
  add_linear(list, prefix + "self_attn.q_proj", queries, hidden, config.qkv_bias);
  add_linear(list, prefix + "self_attn.k_proj", keys, hidden, config.qkv_bias);
  add_linear(list, prefix + "self_attn.v_proj", keys, hidden, config.qkv_bias);
  if (config.has_qk_norm()) {
    list.push_back({prefix + "self_attn.q_norm.weight", {config.head_dim}});
    list.push_back({prefix + "self_attn.k_norm.weight", {config.head_dim}});
  }
  add_linear(list, prefix + "self_attn.o_proj", hidden, queries, config.proj_bias);
  list.push_back({prefix + "post_attention_layernorm.weight", {hidden}});
  if (!config.is_moe_layer(layer)) {
    add_mlp(list, prefix + "mlp.", hidden, config.ffn_hidden_size, config.mlp_bias);
    return;
  }
  add_linear(list, prefix + "mlp.gate", config.num_experts, hidden, false);
  for (int64_t expert = 0; expert < config.num_experts; ++expert) {
    add_mlp(list, fmt::format("{}mlp.experts.{}.", prefix, expert), hidden,
            config.expert_ffn_hidden_size, false);
  }
}

// The number that follows `marker` in a name, or -1.
int64_t number_after(std::string_view name, std::string_view marker) {
  int64_t number = -1;
  if (const size_t at = name.find(marker); at != std::string_view::npos) {
    std::from_chars(name.data() + at + marker.size(), name.data() + name.size(), number);
  }
  return number;
}

// A stored tensor that holds a parameter, from some row on.
struct Container {
  TensorSpec spec;
  int64_t first_row = 0;
};

// Where a parameter may be if not under its own name.
std::optional<Container> other_container(const TensorSpec& parameter, const ModelConfig& config) {
  if (config.tied_embeddings && parameter.name == embedding_name) {
    return Container{{head_name, parameter.shape}};
  }
  // transformers 5 stacks the experts, and puts each one's gate above its up projection.
  constexpr std::string_view marker = ".experts.";
  const int64_t expert = number_after(parameter.name, marker);
  if (expert < 0) return {};
  const std::string prefix = parameter.name.substr(0, parameter.name.find(marker) + marker.size());
  const int64_t rows = parameter.shape[0];
  const int64_t columns = parameter.shape[1];
  if (parameter.name.ends_with("down_proj.weight")) {
    return Container{{prefix + "down_proj", {config.num_experts, rows, columns}}, expert * rows};
  }
  const int64_t half = parameter.name.ends_with("up_proj.weight") ? 1 : 0;
  return Container{{prefix + "gate_up_proj", {config.num_experts, 2 * rows, columns}},
                   (2 * expert + half) * rows};
}

void check_stored(const SafetensorsReader& file, const TensorSpec& expected) {
  const TensorSpec& stored = *file.find(expected.name);
  if (find_stored_dtype(stored.dtype)->widen == nullptr) {
    refuse(file.path(), fmt::format("{} is {}; quantised weights are not implemented", stored.name,
                                    stored.dtype));
  }
  if (stored.shape != expected.shape) {
    refuse(file.path(),
           fmt::format("{} has shape [{}], but the model's configuration needs [{}]", stored.name,
                       fmt::join(stored.shape, ", "), fmt::join(expected.shape, ", ")));
  }
}

// Some tools save both ends of a tie. If they differ, either choice would be a guess.
void check_tie(const SafetensorsReader& embedding, const SafetensorsReader& head,
               const ModelConfig& config) {
  check_stored(head, {head_name, {config.vocab_size, config.hidden_size}});
  std::vector<float> first(config.hidden_size);
  std::vector<float> second(config.hidden_size);
  for (int64_t row = 0; row < config.vocab_size; ++row) {
    embedding.read(embedding_name, {row, 1}, first);
    head.read(head_name, {row, 1}, second);
    if (std::memcmp(first.data(), second.data(), first.size() * sizeof(float)) == 0) continue;
    refuse(head.path(), fmt::format("tie_word_embeddings is true, but {} differs from {} in row {}",
                                    head_name, embedding_name, row));
  }
}

struct Stored {
  size_t file = 0;
  bool used = false;
};
using Inventory = std::map<std::string_view, Stored>;

Inventory take_inventory(const std::vector<SafetensorsReader>& files) {
  Inventory inventory;
  for (size_t i = 0; i < files.size(); ++i) {
    for (const TensorSpec& tensor : files[i].tensors()) {
      const auto [other, is_new] = inventory.emplace(tensor.name, Stored{i});
      if (is_new) continue;
      refuse(files[i].path(),
             fmt::format("tensor {} is also in {}", text::excerpt(tensor.name, 120),
                         files[other->second.file].path().filename().string()));
    }
  }
  return inventory;
}

void refuse_unused(const Inventory& inventory, const fs::path& folder, const ModelConfig& config) {
  std::vector<std::string_view> unused;
  for (const auto& [name, stored] : inventory) {
    // Old versions of transformers saved this buffer, and all versions compute it again.
    if (!stored.used && !name.ends_with("rotary_emb.inv_freq")) unused.push_back(name);
  }
  std::error_code ignored;
  if (!unused.empty() && fs::exists(folder / config_file, ignored)) {
    // Layers that --num-layers cuts off are left out on purpose.
    const int64_t saved_layers = read_model_config(folder).num_layers;
    std::erase_if(unused, [&](std::string_view name) {
      const int64_t layer = number_after(name, layer_prefix);
      return layer >= config.num_layers && layer < saved_layers;
    });
  }
  if (unused.empty()) return;
  refuse(folder,
         fmt::format("the model's configuration has no use for tensor {}{}",
                     text::excerpt(unused[0], 120),
                     unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : ""));
}

}  // namespace

std::vector<TensorSpec> list_parameters(const ModelConfig& config) {
  std::vector<TensorSpec> list = {{embedding_name, {config.vocab_size, config.hidden_size}}};
  for (int64_t layer = 0; layer < config.num_layers; ++layer) add_layer(list, config, layer);
  list.push_back({"model.norm.weight", {config.hidden_size}});
  if (!config.tied_embeddings) list.push_back({head_name, {config.vocab_size, config.hidden_size}});
  return list;
}

ModelWeights::ModelWeights(const fs::path& folder, const ModelConfig& config) {
  const fs::path found = find_checkpoint(folder);
  files_ = open_shards(found);
  Inventory inventory = take_inventory(files_);
  for (const TensorSpec& parameter : list_parameters(config)) {
    Container container{parameter};
    if (!inventory.contains(parameter.name)) {
      container = other_container(parameter, config).value_or(container);
    }
    const auto stored = inventory.find(container.spec.name);
    if (stored == inventory.end()) {
      refuse(found,
             fmt::format("its weights lack {}{}", parameter.name,
                         parameter.name == head_name ? ", and tie_word_embeddings is false" : ""));
    }
    stored->second.used = true;
    check_stored(files_[stored->second.file], container.spec);
    const int64_t rows = parameter.shape.size() == 2 ? parameter.shape[0] : 1;
    locations_[parameter.name] = {stored->second.file, container.spec.name, container.first_row,
                                  rows};
  }
  if (const auto head = inventory.find(head_name); head != inventory.end() && !head->second.used) {
    check_tie(files_[inventory.at(embedding_name).file], files_[head->second.file], config);
    head->second.used = true;
  }
  refuse_unused(inventory, found, config);
}

void ModelWeights::read(std::string_view name, const Slice& slice, std::span<float> out) const {
  const auto found = locations_.find(name);
  if (found == locations_.end()) {
    throw std::invalid_argument(fmt::format("the model has no parameter {}", name));
  }
  const Location& location = found->second;
  const SafetensorsReader& file = files_[location.file];
  Slice part = resolve(slice, location.rows, file.find(location.tensor)->shape.back());
  part.first_row += location.first_row;
  file.read(location.tensor, part, out);
}

}  // namespace rankscope::checkpoint
