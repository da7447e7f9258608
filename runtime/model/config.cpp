#include "runtime/model/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "formats/base/input_error.h"

namespace rankscope::runtime {
namespace {

namespace fs = std::filesystem;
using checkpoint::Family;

// A token key has 11 bits for the expert's number plus one.
constexpr int64_t max_experts = 2046;

ModelConfig tiny_dense() {
  ModelConfig config;
  config.vocab_size = 256;
  config.hidden_size = 128;
  config.ffn_hidden_size = 384;
  config.num_layers = 4;
  config.num_heads = 8;
  config.num_query_groups = 4;
  config.head_dim = 16;
  return config;
}

// Qwen3-MoE is the one family with experts, so that it can be saved.
void add_experts(ModelConfig& config, int64_t experts) {
  config.family = Family::qwen3_moe;
  config.num_experts = experts;
  config.experts_per_token = std::min<int64_t>(2, experts);
  config.expert_ffn_hidden_size = config.ffn_hidden_size;
  config.norm_topk_prob = true;
}

ModelConfig tiny_moe() {
  ModelConfig config = tiny_dense();
  config.ffn_hidden_size = 96;
  add_experts(config, 8);
  return config;
}

// Also in formats that cannot be read: those must be refused, not replaced by random weights.
bool holds_weights(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    for (const char* ending :
         {".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack"}) {
      if (name.ends_with(ending)) return true;
    }
  }
  return false;
}

ModelChoice open_source(const std::string& source) {
  if (source.empty() || source == "tiny-dense") return {tiny_dense()};
  if (source == "tiny-moe") return {tiny_moe()};
  if (!fs::exists(source)) {
    throw InputError(fmt::format(
        "--model {} is not tiny-dense, tiny-moe, or an existing folder or config.json", source));
  }
  ModelChoice choice{checkpoint::read_model_config(source)};
  if (fs::is_directory(source) && holds_weights(source)) choice.weights = source;
  return choice;
}

void override_attention(ModelConfig& config, const ModelOptions& options) {
  const bool heads_fill_width = config.head_dim * config.num_heads == config.hidden_size;
  config.hidden_size = options.hidden_size.value_or(config.hidden_size);
  config.num_heads = options.heads.value_or(config.num_heads);
  config.num_query_groups = options.query_groups.value_or(config.num_query_groups);
  if (options.head_size) {
    config.head_dim = *options.head_size;
  } else if (heads_fill_width) {
    if (config.hidden_size % config.num_heads != 0) {
      throw InputError(fmt::format(
          "--num-attention-heads {} does not divide --hidden-size {}; set --kv-channels",
          config.num_heads, config.hidden_size));
    }
    config.head_dim = config.hidden_size / config.num_heads;
  }
  config.rope_theta = options.rope_base.value_or(config.rope_theta);
  if (options.qkv_bias) {
    config.qkv_bias = true;
    if (config.family == Family::llama && !config.proj_bias) config.family = Family::qwen2;
  }
  if (options.qk_norm && !config.has_qk_norm()) config.family = Family::qwen3;
}

void override_experts(ModelConfig& config, const ModelOptions& options) {
  if (options.experts && config.num_experts == 0) add_experts(config, *options.experts);
  if (config.num_experts == 0) {
    for (const auto& [flag, given] :
         {std::pair{"--moe-router-topk", options.top_k.has_value()},
          {"--moe-ffn-hidden-size", options.expert_hidden_size.has_value()},
          {"--moe-router-pre-softmax", options.router_pre_softmax},
          {"--moe-aux-loss-coeff", options.aux_loss_coefficient.value_or(0) != 0}}) {
      if (given) throw InputError(fmt::format("{} needs --model tiny-moe or --num-experts", flag));
    }
    return;
  }
  config.num_experts = options.experts.value_or(config.num_experts);
  config.experts_per_token = options.top_k.value_or(config.experts_per_token);
  config.expert_ffn_hidden_size = options.expert_hidden_size.value_or(
      options.ffn_hidden_size.value_or(config.expert_ffn_hidden_size));
  if (options.router_pre_softmax) config.norm_topk_prob = false;
  if (config.add_aux_loss && config.aux_loss_coefficient != 0 && !options.aux_loss_coefficient) {
    throw InputError(fmt::format(
        "the model sets output_router_logits, and transformers' load-balancing loss over all "
        "layers at once is not implemented; give --moe-aux-loss-coeff {} for Megatron's, which is "
        "taken layer by layer, or 0 for none",
        config.aux_loss_coefficient));
  }
}

void check_sizes(const ModelConfig& config) {
  if (config.num_heads % config.num_query_groups != 0) {
    throw InputError(fmt::format("--num-query-groups {} does not divide --num-attention-heads {}",
                                 config.num_query_groups, config.num_heads));
  }
  if (config.head_dim % 2 != 0) {
    throw InputError(
        fmt::format("RoPE needs an even head size (--kv-channels), and it is {}", config.head_dim));
  }
  if (config.experts_per_token > config.num_experts) {
    throw InputError(fmt::format("--moe-router-topk {} is more than --num-experts {}",
                                 config.experts_per_token, config.num_experts));
  }
  if (config.num_experts > max_experts) {
    throw InputError(
        fmt::format("{} experts are more than the limit of {}", config.num_experts, max_experts));
  }
}

// Fewer layers, or heads cut another way, would load without complaint and spoil the next save.
void check_resumable(const ModelConfig& config, const ModelConfig& saved, const fs::path& folder) {
  for (const auto& [what, own, theirs] :
       {std::tuple{"--num-layers", config.num_layers, saved.num_layers},
        {"--kv-channels", config.head_dim, saved.head_dim},
        {"--tie-embeddings", int64_t{config.tied_embeddings}, int64_t{saved.tied_embeddings}}}) {
    if (own == theirs) continue;
    throw InputError(fmt::format("the checkpoint {} has {} {}, but this run has {}",
                                 folder.string(), what, theirs, own));
  }
}

}  // namespace

ModelChoice choose_model(const ModelOptions& options, const fs::path& checkpoint) {
  std::optional<ModelConfig> saved;
  if (!checkpoint.empty()) saved = checkpoint::read_model_config(checkpoint);
  ModelChoice choice =
      saved && options.source.empty() ? ModelChoice{*saved} : open_source(options.source);
  ModelConfig& config = choice.config;
  config.num_layers = options.layers.value_or(config.num_layers);
  config.vocab_size = options.vocab_size.value_or(config.vocab_size);
  config.ffn_hidden_size = options.ffn_hidden_size.value_or(config.ffn_hidden_size);
  config.norm_epsilon = options.norm_epsilon.value_or(config.norm_epsilon);
  config.init_std = options.init_std.value_or(config.init_std);
  config.tied_embeddings |= options.tie_embeddings;
  override_attention(config, options);
  override_experts(config, options);
  check_sizes(config);
  if (saved) {
    check_resumable(config, *saved, checkpoint);
    choice.weights = checkpoint;
  }
  return choice;
}

bool has_experts(const ModelConfig& config) {
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    if (config.is_moe_layer(layer)) return true;
  }
  return false;
}

void check_layout(const ModelConfig& config, const Layout& layout) {
  const auto require = [](const std::string& divisor, int64_t parts, int64_t total,
                          const char* what) {
    if (total % parts != 0) {
      throw InputError(fmt::format("{} does not divide the model's {} {}", divisor, total, what));
    }
  };
  const std::string tp = fmt::format("--tp {}", layout.tp);
  const char* heads = "attention heads (--num-attention-heads)";
  const char* groups = "query groups (--num-query-groups)";
  require(tp, layout.tp, config.num_heads, heads);
  require(tp, layout.tp, config.num_query_groups, groups);
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    if (config.is_moe_layer(layer)) continue;
    require(tp, layout.tp, config.ffn_hidden_size, "MLP columns (--ffn-hidden-size)");
  }
  if (layout.cp_comm == CpComm::all_to_all) {
    const std::string both = fmt::format("with --cp-comm-type a2a, {} x --cp {}", tp, layout.cp);
    require(both, layout.tp * layout.cp, config.num_heads, heads);
    require(both, layout.tp * layout.cp, config.num_query_groups, groups);
  }
  require(fmt::format("--pp {}", layout.pp), layout.pp, config.num_layers, "layers (--num-layers)");
  if (!has_experts(config)) {
    if (layout.ep == 1) return;
    throw InputError(fmt::format(
        "--ep {} needs a model with experts: --model tiny-moe or --num-experts", layout.ep));
  }
  require(fmt::format("--ep {}", layout.ep), layout.ep, config.num_experts,
          "experts (--num-experts)");
  if (layout.stage_size() % layout.ep != 0) {
    throw InputError(fmt::format(
        "--ep {} does not divide --tp {} x --cp {} x --dp {} = {}: expert parallelism adds no "
        "ranks, but shares out those of a pipeline stage, so raise --dp",
        layout.ep, layout.tp, layout.cp, layout.dp, layout.stage_size()));
  }
}

Share layers_of_stage(const ModelConfig& config, const Layout& layout, int stage) {
  return share_of(config.num_layers, layout.pp, stage);
}

std::string layer_site(int64_t layer) { return fmt::format("layers.{}", layer); }

}  // namespace rankscope::runtime
