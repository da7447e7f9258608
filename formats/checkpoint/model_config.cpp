#include "formats/checkpoint/model_config.h"

#include <absl/strings/str_join.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "formats/base/input_error.h"
#include "formats/base/python_json.h"
#include "formats/base/text_file.h"
#include "formats/checkpoint/folder.h"
#include "formats/checkpoint/json_fields.h"

namespace rankscope::checkpoint {
namespace {

using nlohmann::json;

// Far above real models, and low enough that no product of sizes overflows.
constexpr int64_t max_vocabulary = (int64_t{1} << 31) - 1;
constexpr int64_t max_width = int64_t{1} << 20;
constexpr int64_t max_layers = 4096;
constexpr int64_t max_experts_in_all_layers = int64_t{1} << 18;
constexpr int64_t max_positions = int64_t{1} << 40;

struct FamilyFacts {
  std::string_view model_type;
  std::string_view architecture;
  // What transformers assumes for a missing key. 0 means that it follows from other sizes.
  int64_t query_groups;
  int64_t head_dim;
  int64_t positions;
};

// In the order of Family.
constexpr std::array<FamilyFacts, 4> families = {{
    {"llama", "LlamaForCausalLM", 0, 0, 2048},
    {"qwen2", "Qwen2ForCausalLM", 32, 0, 32768},
    {"qwen3", "Qwen3ForCausalLM", 32, 128, 32768},
    {"qwen3_moe", "Qwen3MoeForCausalLM", 4, 0, 32768},
}};

const FamilyFacts& facts_of(Family family) { return families.at(static_cast<size_t>(family)); }

// Collects features, so that one message names them all.
class Unsupported {
 public:
  void add(std::string_view feature, std::string_view key, const json& value) {
    list_.push_back(fmt::format("{} ({} is {})", feature, key, show(value)));
  }
  void report(const JsonFields& fields) const {
    if (!list_.empty()) fields.fail("not implemented: " + absl::StrJoin(list_, "; "));
  }

 private:
  std::vector<std::string> list_;
};

Family take_family(JsonFields& fields) {
  const json model_type = fields.take("model_type");
  for (size_t i = 0; i < families.size(); ++i) {
    if (model_type == std::string(families[i].model_type)) return static_cast<Family>(i);
  }
  fields.fail("model_type", model_type, "llama, qwen2, qwen3 or qwen3_moe");
}

void take_sizes(JsonFields& fields, ModelConfig& config) {
  const FamilyFacts& facts = facts_of(config.family);
  config.vocab_size = fields.take_integer("vocab_size", 1, max_vocabulary);
  config.hidden_size = fields.take_integer("hidden_size", 1, max_width);
  config.ffn_hidden_size = fields.take_integer("intermediate_size", 1, max_width);
  config.num_layers = fields.take_integer("num_hidden_layers", 1, max_layers);
  config.num_heads = fields.take_integer("num_attention_heads", 1, max_width);
  const bool as_heads = facts.query_groups == 0 || fields.rest().contains("num_key_value_heads");
  config.num_query_groups = fields.take_integer("num_key_value_heads", 1, max_width,
                                                as_heads ? config.num_heads : facts.query_groups);
  config.head_dim = fields.take_integer(
      "head_dim", 1, max_width,
      facts.head_dim != 0 ? facts.head_dim : config.hidden_size / config.num_heads);
  config.max_positions =
      fields.take_integer("max_position_embeddings", 1, max_positions, facts.positions);
  if (config.num_heads % config.num_query_groups != 0) {
    fields.fail("num_key_value_heads", config.num_query_groups,
                fmt::format("a divisor of num_attention_heads, {}", config.num_heads));
  }
  if (config.head_dim == 0 || config.head_dim % 2 != 0) {
    fields.fail("head_dim", config.head_dim, "positive and even for RoPE");
  }
}

void take_experts(JsonFields& fields, ModelConfig& config) {
  // transformers 5 saves the second spelling.
  const int64_t most = max_experts_in_all_layers / config.num_layers;
  const int64_t renamed = fields.take_integer("num_local_experts", 0, most, -1);
  config.num_experts = fields.take_integer("num_experts", 0, most,
                                           renamed < 0 ? std::nullopt : std::optional(renamed));
  if (renamed >= 0 && renamed != config.num_experts) {
    fields.fail("num_local_experts", renamed, "the same as num_experts");
  }
  config.experts_per_token = fields.take_integer(
      "num_experts_per_tok", 1, config.num_experts > 0 ? config.num_experts : most);
  config.expert_ffn_hidden_size = fields.take_integer("moe_intermediate_size", 1, max_width);
  config.norm_topk_prob = fields.take_flag("norm_topk_prob");
  config.aux_loss_coefficient = fields.take_number("router_aux_loss_coef", 0, 0.001);
  config.add_aux_loss = fields.take_flag("output_router_logits");
  config.decoder_sparse_step = fields.take_integer("decoder_sparse_step", 1, max_layers, 1);
  const json dense = fields.take("mlp_only_layers");
  if (dense.is_null()) return;
  if (!dense.is_array() || !std::all_of(dense.begin(), dense.end(), [](const json& layer) {
        return layer.is_number_unsigned();
      })) {
    fields.fail("mlp_only_layers", dense, "a list of layer numbers");
  }
  config.mlp_only_layers = dense.get<std::vector<int64_t>>();
}

struct Rope {
  double theta = 0;
  RopeScaling scaling;
  bool operator==(const Rope&) const = default;
};

Rope take_rope_object(JsonFields& rope, double theta, int64_t positions, Unsupported& unsupported) {
  constexpr double tiny = 1e-9;
  Rope result{rope.take_number("rope_theta", 1, theta)};
  RopeScaling& scaling = result.scaling;
  const std::string type = rope.take_string("rope_type", rope.take_string("type", "default"));
  if (type == "linear") {
    scaling = {RopeScaling::Kind::linear, rope.take_number("factor", tiny)};
  } else if (type == "llama3") {
    scaling = {RopeScaling::Kind::llama3, rope.take_number("factor", tiny),
               rope.take_number("low_freq_factor", tiny),
               rope.take_number("high_freq_factor", tiny),
               rope.take_integer("original_max_position_embeddings", 1, max_positions, positions)};
    if (scaling.high_freq_factor <= scaling.low_freq_factor) {
      rope.fail("high_freq_factor", scaling.high_freq_factor, "above low_freq_factor");
    }
  } else if (type != "default") {
    unsupported.add("RoPE scaling other than linear or llama3", "rope_type", type);
    return result;
  }
  for (const auto& item : rope.rest().items()) {
    const bool neutral = item.value().is_null() ||
                         item.key() == "original_max_position_embeddings" ||
                         (item.key().ends_with("factor") && item.value() == 1);
    if (!neutral) unsupported.add("this RoPE parameter", item.key(), item.value());
  }
  return result;
}

// transformers 4 has rope_theta and rope_scaling; version 5 has rope_parameters. They resolve a
// conflict differently, so it is refused.
void take_rope(JsonFields& fields, ModelConfig& config, Unsupported& unsupported) {
  const double given_theta = fields.take_number("rope_theta", 1, 0);
  const int64_t given_positions =
      fields.take_integer("original_max_position_embeddings", 1, max_positions, 0);
  std::optional<Rope> agreed;
  const double theta = given_theta != 0 ? given_theta : config.rope_theta;
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    auto object = fields.take_object(key);
    if (!object) continue;
    const Rope rope = take_rope_object(
        *object, theta, given_positions != 0 ? given_positions : config.max_positions, unsupported);
    if (agreed && rope != *agreed) fields.fail("rope_scaling and rope_parameters disagree");
    if (given_theta != 0 && rope.theta != given_theta) {
      fields.fail(fmt::format("rope_theta is {}, but {} in {}", given_theta, rope.theta, key));
    }
    const int64_t positions = rope.scaling.original_max_positions;
    if (given_positions != 0 && positions != 0 && positions != given_positions) {
      fields.fail(fmt::format("original_max_position_embeddings is {}, but {} in {}",
                              given_positions, positions, key));
    }
    agreed = rope;
  }
  config.rope_theta = agreed ? agreed->theta : theta;
  if (agreed) config.rope_scaling = agreed->scaling;
}

// Qwen configurations name a window even when no layer uses it.
void refuse_sliding_window(JsonFields& fields, const ModelConfig& config,
                           Unsupported& unsupported) {
  const bool by_layer = config.family == Family::qwen2 || config.family == Family::qwen3;
  const bool has_default =
      config.family != Family::llama && !fields.rest().contains("sliding_window");
  const json window = has_default ? json(4096) : fields.take("sliding_window");
  const bool enabled = fields.take_flag("use_sliding_window", config.family == Family::llama);
  const int64_t first_sliding = fields.take_integer("max_window_layers", 0, max_width, 28);
  const json layer_types = fields.take("layer_types");
  for (const json& type : layer_types) {
    if (type != "full_attention") {
      unsupported.add("sliding-window or other partial attention", "one of layer_types", type);
      return;
    }
  }
  const bool reaches_a_layer =
      !by_layer || (layer_types.is_null() && first_sliding < config.num_layers);
  if (enabled && !window.is_null() && reaches_a_layer) {
    unsupported.add("sliding-window attention", "sliding_window", window);
  }
}

void take_biases(JsonFields& fields, ModelConfig& config, Unsupported& unsupported) {
  const bool is_qwen2 = config.family == Family::qwen2;
  config.qkv_bias = fields.take_flag("attention_bias", is_qwen2);
  config.proj_bias = config.qkv_bias && !is_qwen2;
  config.mlp_bias = fields.take_flag("mlp_bias");
  if (is_qwen2 && !config.qkv_bias)
    unsupported.add("Qwen2 without biases", "attention_bias", false);
  if (config.mlp_bias && config.family != Family::llama) {
    unsupported.add("Qwen with MLP biases", "mlp_bias", true);
  }
}

void refuse_other_architectures(JsonFields& fields, Family family, Unsupported& unsupported) {
  for (const json& name : fields.take("architectures")) {
    const bool early_spelling = family == Family::llama && name == "LLaMAForCausalLM";
    if (name != std::string(facts_of(family).architecture) && !early_spelling) {
      unsupported.add("this model class", "one of architectures", name);
    }
  }
  const std::string activation = fields.take_string("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    unsupported.add("an activation other than SiLU", "hidden_act", activation);
  }
}

// Keys by which transformers, or a model that borrows one of these model types, computes something
// else. Each is harmless when null, empty or at its neutral value.
void refuse_other_features(const JsonFields& fields, Unsupported& unsupported) {
  struct Feature {
    std::string_view name;
    std::vector<std::string_view> keys;
    json neutral;
  };
  static const Feature features[] = {
      {"quantisation", {"quantization_config", "quantization", "compression_config"}, nullptr},
      {"custom model code", {"auto_map"}, nullptr},
      {"layers that differ", {"per_layer_config", "pruned_heads", "no_rope_layers"}, nullptr},
      {"dual chunk attention", {"dual_chunk_attention_config"}, nullptr},
      {"partial RoPE", {"partial_rotary_factor", "rotary_pct"}, 1},
      {"interleaved RoPE", {"rope_interleaved"}, false},
      {"ALiBi", {"alibi", "use_alibi"}, false},
      {"bidirectional attention", {"is_causal"}, true},
      {"cross-attention", {"add_cross_attention", "is_encoder_decoder"}, false},
      {"soft-capping", {"attn_logit_softcapping", "final_logit_softcapping"}, 0},
      {"clipped projections", {"clip_qkv"}, nullptr},
      {"a scaled attention", {"attention_multiplier", "query_pre_attn_scalar"}, nullptr},
      {"scaled activations",
       {"embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb",
        "routed_scaling_factor"},
       1},
      {"shared experts", {"shared_expert_intermediate_size", "n_shared_experts"}, 0},
      {"router jitter", {"router_jitter_noise"}, 0},
      {"experts in a dense model_type", {"num_experts", "num_local_experts"}, 0},
  };
  for (const auto& item : fields.rest().items()) {
    const std::string& key = item.key();
    const json& value = item.value();
    if (value.empty()) continue;
    if ((key.ends_with("dropout") || key.ends_with("_pdrop")) && value != 0) {
      unsupported.add("dropout", key, value);
    }
    for (const Feature& feature : features) {
      if (std::ranges::count(feature.keys, key) > 0 && value != feature.neutral) {
        unsupported.add(feature.name, key, value);
      }
    }
  }
}

json rope_scaling_json(const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::none) return nullptr;
  if (scaling.kind == RopeScaling::Kind::linear) {
    return {{"rope_type", "linear"}, {"factor", scaling.factor}};
  }
  return {{"rope_type", "llama3"},
          {"factor", scaling.factor},
          {"low_freq_factor", scaling.low_freq_factor},
          {"high_freq_factor", scaling.high_freq_factor},
          {"original_max_position_embeddings", scaling.original_max_positions}};
}

void check_expressible(const ModelConfig& config) {
  const bool biases_fit = config.family == Family::qwen2 ? config.qkv_bias && !config.proj_bias
                                                         : config.qkv_bias == config.proj_bias;
  const char* problem = nullptr;
  if (!biases_fit || (config.mlp_bias && config.family != Family::llama)) problem = "these biases";
  if (config.num_experts > 0 && config.family != Family::qwen3_moe) problem = "experts";
  if (problem == nullptr) return;
  throw InputError(fmt::format("the config.json of a {} model cannot describe {}",
                               name_of(config.family), problem));
}

}  // namespace

std::string_view name_of(Family family) { return facts_of(family).model_type; }

bool ModelConfig::is_moe_layer(int64_t layer) const {
  return num_experts > 0 && (layer + 1) % decoder_sparse_step == 0 &&
         std::ranges::count(mlp_only_layers, layer) == 0;
}

ModelConfig parse_model_config(std::string_view text, std::string_view source) {
  JsonFields fields(text, source);
  ModelConfig config;
  Unsupported unsupported;
  config.family = take_family(fields);
  refuse_other_architectures(fields, config.family, unsupported);
  take_sizes(fields, config);
  if (config.family == Family::qwen3_moe) take_experts(fields, config);
  take_rope(fields, config, unsupported);
  take_biases(fields, config, unsupported);
  refuse_sliding_window(fields, config, unsupported);
  config.norm_epsilon = fields.take_number("rms_norm_eps", 0, config.norm_epsilon);
  config.init_std = fields.take_number("initializer_range", 0, config.init_std);
  config.tied_embeddings = fields.take_flag("tie_word_embeddings");
  config.dtype = fields.take_string("dtype", fields.take_string("torch_dtype", config.dtype));

  // torch counts a negative index from the end.
  const int64_t none = config.vocab_size;
  const int64_t pad = fields.take_integer("pad_token_id", -none, none - 1, none);
  if (pad != none) config.pad_token_id = pad < 0 ? pad + config.vocab_size : pad;

  refuse_other_features(fields, unsupported);
  unsupported.report(fields);
  // These would be untrue of a file that we write.
  fields.take("transformers_version");
  fields.take("_name_or_path");
  config.other_keys = fields.rest().dump();
  return config;
}

ModelConfig read_model_config(const std::filesystem::path& path) {
  const std::filesystem::path found = find_checkpoint(path);
  std::error_code ignored;
  const auto file = std::filesystem::is_directory(found, ignored) ? found / config_file : found;
  return parse_model_config(text::read_text(file, max_settings_mebibytes), file.native());
}

std::string to_json(const ModelConfig& config) {
  check_expressible(config);
  json out = json::parse(config.other_keys);
  out["model_type"] = name_of(config.family);
  out["architectures"] = json::array({facts_of(config.family).architecture});
  out["vocab_size"] = config.vocab_size;
  out["hidden_size"] = config.hidden_size;
  out["intermediate_size"] = config.ffn_hidden_size;
  out["num_hidden_layers"] = config.num_layers;
  out["num_attention_heads"] = config.num_heads;
  out["num_key_value_heads"] = config.num_query_groups;
  out["head_dim"] = config.head_dim;
  out["max_position_embeddings"] = config.max_positions;
  out["hidden_act"] = "silu";
  out["rms_norm_eps"] = config.norm_epsilon;
  out["initializer_range"] = config.init_std;
  out["rope_theta"] = config.rope_theta;
  out["rope_scaling"] = rope_scaling_json(config.rope_scaling);
  out["tie_word_embeddings"] = config.tied_embeddings;
  out["dtype"] = config.dtype;
  out["torch_dtype"] = config.dtype;
  // A smaller --vocab-size can leave the id outside, where it has no effect.
  if (config.pad_token_id >= 0 && config.pad_token_id < config.vocab_size) {
    out["pad_token_id"] = config.pad_token_id;
  }
  if (config.family != Family::qwen2) out["attention_bias"] = config.qkv_bias;
  if (config.family == Family::llama) out["mlp_bias"] = config.mlp_bias;
  if (config.family == Family::qwen3_moe) {
    out["num_experts"] = config.num_experts;
    out["num_experts_per_tok"] = config.experts_per_token;
    out["moe_intermediate_size"] = config.expert_ffn_hidden_size;
    out["norm_topk_prob"] = config.norm_topk_prob;
    out["router_aux_loss_coef"] = config.aux_loss_coefficient;
    out["output_router_logits"] = config.add_aux_loss;
    out["decoder_sparse_step"] = config.decoder_sparse_step;
    out["mlp_only_layers"] = config.mlp_only_layers;
  }
  return text::unquote_non_finite(out.dump(2)) + "\n";
}

std::vector<float> rope_inverse_frequencies(const ModelConfig& config) {
  const RopeScaling& scaling = config.rope_scaling;
  std::vector<float> frequencies;
  for (int64_t i = 0; i < config.head_dim; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(config.head_dim);
    const double plain = 1.0F / std::pow(static_cast<float>(config.rope_theta), exponent);
    // llama3 leaves short waves alone, slows long ones down, and blends those between.
    double kept = 0;
    if (scaling.kind == RopeScaling::Kind::llama3) {
      const double turns =
          static_cast<double>(scaling.original_max_positions) * plain / (2 * std::numbers::pi);
      kept = std::clamp(
          (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor),
          0.0, 1.0);
    }
    frequencies.push_back(static_cast<float>(kept * plain + (1 - kept) * plain / scaling.factor));
  }
  return frequencies;
}

}  // namespace rankscope::checkpoint
