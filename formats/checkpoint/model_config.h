// Hugging Face config.json, for the model families of docs/trainer.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace rankscope::checkpoint {

enum class Family : uint8_t { llama, qwen2, qwen3, qwen3_moe };

// The `model_type` of config.json.
std::string_view name_of(Family family);

struct RopeScaling {
  enum class Kind : uint8_t { none, linear, llama3 };
  Kind kind = Kind::none;
  double factor = 1;
  // For llama3 only.
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  int64_t original_max_positions = 0;
  bool operator==(const RopeScaling&) const = default;
};

// Every family is a pre-norm decoder with RMSNorm, rotate-half RoPE, grouped queries and SwiGLU.
struct ModelConfig {
  Family family = Family::llama;
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t ffn_hidden_size = 0;  // of dense layers
  int64_t num_layers = 0;
  int64_t num_heads = 0;
  int64_t num_query_groups = 0;  // key and value heads
  int64_t head_dim = 0;
  int64_t max_positions = 2048;
  double norm_epsilon = 1e-6;
  double init_std = 0.02;
  double rope_theta = 10000;
  RopeScaling rope_scaling;
  bool tied_embeddings = false;
  bool qkv_bias = false;
  bool proj_bias = false;  // on the attention output projection
  bool mlp_bias = false;
  // If not negative, the lookup gives this row of the embedding no gradient (torch's padding_idx).
  // The output layer's gradient still reaches it when the two are tied.
  int64_t pad_token_id = -1;

  // For qwen3_moe only.
  int64_t num_experts = 0;
  int64_t experts_per_token = 0;
  int64_t expert_ffn_hidden_size = 0;
  bool norm_topk_prob = false;  // false: softmax over all experts, then top-k, not renormalised
  double aux_loss_coefficient = 0;
  bool add_aux_loss = false;  // output_router_logits: without it, transformers leaves the term out
  int64_t decoder_sparse_step = 1;
  std::vector<int64_t> mlp_only_layers;

  std::string dtype = "float32";  // that the weights are stored in
  // A JSON object of the keys that do not affect training, such as eos_token_id, kept for saving.
  std::string other_keys = "{}";

  // An RMSNorm over each query and key head, before RoPE.
  [[nodiscard]] bool has_qk_norm() const {
    return family == Family::qwen3 || family == Family::qwen3_moe;
  }
  [[nodiscard]] bool is_moe_layer(int64_t layer) const;

  bool operator==(const ModelConfig&) const = default;
};

// Reads a config.json, or the one in a folder. Throws an InputError that names every feature in it
// that ModelConfig cannot express.
ModelConfig read_model_config(const std::filesystem::path& path);

// `source` names the text in messages.
ModelConfig parse_model_config(std::string_view json, std::string_view source);

// Text that transformers 4 and 5 both read. Throws InputError if the family cannot express the
// configuration, such as Llama with experts.
std::string to_json(const ModelConfig& config);

// The head_dim / 2 angles per position, after scaling. In fp32, as transformers holds them.
std::vector<float> rope_inverse_frequencies(const ModelConfig& config);

}  // namespace rankscope::checkpoint
