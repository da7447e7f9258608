// A model's parameters under their Hugging Face names.
#pragma once

#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint/model_config.h"
#include "formats/checkpoint/safetensors.h"

namespace rankscope::checkpoint {

// Every parameter, as F32. Matrices are [outputs, inputs]. The names are:
//   model.embed_tokens.weight, model.norm.weight, and lm_head.weight unless tied;
//   after model.layers.N.
//     input_layernorm.weight, post_attention_layernorm.weight,
//     self_attn.{q,k,v,o}_proj.{weight,bias}, self_attn.{q,k}_norm.weight,
//     mlp.{gate,up,down}_proj.{weight,bias} in a dense layer,
//     mlp.gate.weight (the router) and mlp.experts.E.{gate,up,down}_proj.weight in an MoE layer.
std::vector<TensorSpec> list_parameters(const ModelConfig& config);

// A model folder's one weights file, or else the shards of its index. Throws InputError.
std::vector<SafetensorsReader> open_shards(const std::filesystem::path& folder);

// The model.safetensors of a folder, or the shards that its model.safetensors.index.json names.
class ModelWeights {
 public:
  // Throws InputError for a parameter that is missing or has another shape, and for a tensor that
  // the model would leave unused.
  ModelWeights(const std::filesystem::path& folder, const ModelConfig& config);

  // Takes the names of list_parameters(), also where the files hold all experts in one tensor.
  void read(std::string_view name, const Slice& slice, std::span<float> out) const;

 private:
  struct Location {
    size_t file = 0;
    std::string tensor;
    int64_t first_row = 0;
    int64_t rows = 0;
  };

  std::vector<SafetensorsReader> files_;
  std::map<std::string, Location, std::less<>> locations_;
};

}  // namespace rankscope::checkpoint
